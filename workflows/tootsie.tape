# Marin's Tootsie 8B: a tree of phases on one step axis, with the mistakes of the original run corrected.
#
#   tapeflow run tootsie.tape                               a tiny model on made-up text
#   tapeflow run tootsie.tape -C tootsie/published.tconf    Llama 8B on 12.75T tokens
#
# To begin from a checkpoint of your own, let it stand in for a phase: --set jellyfish=/path/to/checkpoints

import common/tasks.tape

global {
    ducttape_output=out-tootsie
    scale=laptop
    tokens=$tokens@ToyCorpus
    tokenizer=$tokenizer@ToyCorpus
    toy_tokens=40000
    toy_sources="""
        dclm_baseline dolmino_dclm hq_actual hq_synth medium_high medium medium_low low_actual low_synth
        starcoderdata:code stackexchange:code stackexchange_custom:code flan:instructions medu_science_qa:instructions
        arxiv:papers arxiv_markdownified:papers pes2o:papers wiki:wiki wikipedia_markdown:wiki megawika:wiki
        proofpile_2:maths algebraic_stack:maths open_web_math:maths finemath_3_plus:maths all_math:maths gsm8k:maths
        dolmino_math_synth:maths tulu_math:maths mathcoder2_synthmath:maths metamath_owmfilter:maths
        codesearchnet_owmfilter:maths
    """
    held_out=$held_out@ToyCorpus
    held_out_sets="dclm_baseline all_math flan"

    kestrel=$checkpoints@Kestrel
    ocelot=$checkpoints@Ocelot
    jellyfish=$checkpoints@Jellyfish
    phoenix=$checkpoints@Phoenix
    starling=$checkpoints@Starling
}

plan tootsie { reach Results }

task Recipe calls Resolve
    < recipes=tootsie tokens=@ > recipe=recipe.toml plot=schedules.svg
    :: phase=(Phase: kestrel ocelot jellyfish cooldown dessert dessert_pooled phoenix starling deeper_starling)
    :: scale=@ handoff="" gpus=@ nodes=@ gpu_memory=@

task Kestrel calls Train
    < recipe=@Recipe[Phase:kestrel] tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Ocelot calls Continue
    < recipe=@Recipe[Phase:ocelot] parent=$kestrel tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Jellyfish calls Continue
    < recipe=@Recipe[Phase:jellyfish] parent=$ocelot tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Phoenix calls Continue
    < recipe=@Recipe[Phase:phoenix] parent=$jellyfish tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Starling calls Continue
    < recipe=@Recipe[Phase:starling] parent=$phoenix tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task DeeperStarling calls Continue
    < recipe=@Recipe[Phase:deeper_starling] parent=$starling tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task SideBranch calls Continue
    < recipe=(Side:
        cooldown=$recipe@Recipe[Phase:cooldown]
        dessert=$recipe@Recipe[Phase:dessert]
        pooled=$recipe@Recipe[Phase:dessert_pooled]
    )
    < parent=(Side: cooldown=$ocelot dessert=$jellyfish pooled=$jellyfish) tokens=@ tokenizer=@ > checkpoints
    :: .resume=true .gpus=@ .cpus=@ .mem=@ .submitter=@ .nodes=@ .partition=@ .time=@

task Evaluate calls Score
    < weights=(Model:
        jellyfish=$jellyfish
        cooldown=$checkpoints@SideBranch[Side:cooldown]
        dessert=$checkpoints@SideBranch[Side:dessert]
        dessert_pooled=$checkpoints@SideBranch[Side:pooled]
        deeper_starling=$checkpoints@DeeperStarling
    )
    < held_out=@ > scores=scores.json
    :: held_out_sets=@ eval_flags=@ .gpus=$eval_gpus .mem=@ .submitter=@ .partition=@ .time=@

task Results calls Compare
    < scores=@Evaluate[Model:*] > table=table.txt
    :: .echo=true names="jellyfish cooldown dessert dessert_pooled deeper_starling"
