# What the four published recipes share.

global {
    eval_seq_length=32

    # Where the model's work runs. With no GPUs each task keeps to one thread, and several run side by side.
    gpus=0
    eval_gpus=0
    cpus=1
    mem=""
    submitter=shell
    nodes=""
    partition=""
    time=""
}

task ToyCorpus
    < generate=toy_corpus.py
    > tokens tokenizer=tokens/tokenizer held_out=tokens/heldout
    :: toy_tokens=@ toy_sources=@
{
    python3 "$generate" "$tokens" "$toy_tokens" $toy_sources
}

func Train < recipe tokens tokenizer > checkpoints {
    [[ $gpus != 0 ]] || export OMP_NUM_THREADS=1
    settings=(--set data.root="$tokens" --set data.tokenizer="$tokenizer" --set checkpoints.folder="$checkpoints")
    megatron-lite preflight "$recipe" "${settings[@]}" --strict
    megatron-lite train "$recipe" "${settings[@]}" --set log.tensorboard=tensorboard
}

func Continue < recipe parent tokens tokenizer > checkpoints {
    [[ $gpus != 0 ]] || export OMP_NUM_THREADS=1
    settings=(--set data.root="$tokens" --set data.tokenizer="$tokenizer" --set checkpoints.folder="$checkpoints")
    settings+=(--set parent.checkpoint="$parent")
    megatron-lite preflight "$recipe" "${settings[@]}" --strict
    megatron-lite train "$recipe" "${settings[@]}" --set log.tensorboard=tensorboard
}

# Each set is a file NAME.jsonl in the folder held_out.
func Score < weights held_out > scores :: held_out_sets eval_seq_length {
    [[ $gpus != 0 ]] || export OMP_NUM_THREADS=1
    sets=()
    for name in $held_out_sets; do sets+=(--text "$name=$held_out/$name.jsonl"); done
    megatron-lite eval "$weights" "${sets[@]}" --seq-length "$eval_seq_length" --to "$scores"
}

# The first name is the control. With more scores than names, each name takes a run of repeats.
func Compare < scores > table :: names {
    scores=($scores) names=($names) results=()
    repeats=$((${#scores[@]} / ${#names[@]}))
    for i in "${!scores[@]}"; do results+=("${names[i / repeats]}=${scores[i]}"); done
    megatron-lite compare "${results[@]}" | tee "$table"
}
