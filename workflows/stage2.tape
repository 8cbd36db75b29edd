# Two stages: the second warms up again from the first's last rate, on new data.
#
#   tapeflow run stage2.tape                              a tiny model on made-up text
#   tapeflow run stage2.tape -C stage2/published.tconf    1B parameters for 70,000 steps

import common/tasks.tape

global {
    ducttape_output=out-stage2
    scale=laptop
    # Stage 2 starts from this checkpoint, as soon as it exists.
    handoff=iter_0000200
    stage1=$checkpoints@Stage1

    tokens=$tokens@ToyCorpus
    tokenizer=$tokenizer@ToyCorpus
    toy_tokens=200000
    toy_sources="web maths:maths code:code"
    held_out=$held_out@ToyCorpus
}

plan stage2 { reach Results }

task Recipe calls Resolve
    < recipes=stage2 tokens=@ > recipe=recipe.toml plot=schedules.svg
    :: phase=(Stage: 1=stage1 2=stage2) handoff=(Stage: 1="" 2=$handoff) scale=@ gpus=@ nodes=@ gpu_memory=@

task Stage1 calls Train
    < recipe=@Recipe[Stage:1] tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Stage2 calls Continue
    < recipe=@Recipe[Stage:2] parent=$stage1 tokens=@ tokenizer=@ > checkpoints
    :: .await_parent=$handoff .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Evaluate calls Score
    < weights=(Model: stage1=$stage1 stage2=$checkpoints@Stage2) held_out=@ > scores=scores.json
    :: held_out_sets="web maths code" eval_flags=@ .gpus=$eval_gpus .mem=@ .submitter=@ .partition=@ .time=@

task Results calls Compare < scores=@Evaluate[Model:*] > table=table.txt :: .echo=true names="stage1 stage2"
