# Hands one attempt to Slurm. The claim names this process, so nobody takes over while sbatch may still succeed.
#   bash submit.sh JOURNAL SBATCH_ARGUMENT...
{
  read -r || exit 0 # the engine lost the claim, or died, before the folder was ready
  job=$(sbatch --parsable "${@:2}" </dev/null 2>>"$1.log") || exit
  job=${job##*$'\n'} # some sites' sbatch prints a banner first
  echo "job ${job%%;*}" >>"$1"
  exit
}
