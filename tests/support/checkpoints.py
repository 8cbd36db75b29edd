"""Checkpoints of random tensors, and ways to look into them that share no code with the readers."""

import contextlib
import io
import re

import torch
from safetensors.torch import load_file

from megatron_lite.checkpoint.manifest import Description
from megatron_lite.checkpoint.save import Saver
from megatron_lite.families import new_architecture
from megatron_lite.layout import Piece, whole_box
from megatron_lite.progress import Position, Progress
from tests.support.paths import GOLDEN

MEGATRON = GOLDEN / "megatron/ckpt"
SMALL = new_architecture("llama2", layers=2, hidden_size=8, ffn_size=11, heads=4, kv_heads=2, vocab_size=13)
KINDS = ("weights", "master", "exp_avg", "exp_avg_sq", "ema")


def random_state(architecture=SMALL, seed=0, kinds=KINDS):
    """{(kind, name): tensor} as a run in bf16 has it."""
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, shape in architecture.tensor_shapes().items():
        drawn = {kind: torch.randn(shape, generator=generator) for kind in KINDS}
        drawn["weights"] = drawn["master"].bfloat16()
        state |= {(kind, name): drawn[kind] for kind in kinds}
    return state


def whole_pieces(state):
    return [(kind, Piece(name, whole_box(tensor.shape)), tensor) for (kind, name), tensor in state.items()]


def described(step, architecture=SMALL):
    progress = Progress(step=step, clock=step, samples=8 * step, train=Position(cursors={"web": 8 * step}))
    return Description(architecture=architecture, progress=progress, updates=step, training={"recipe": {"name": "a"}})


def save_step(root, step, *, architecture=SMALL, seed=None, retention=None, ephemeral=False, files=None):
    """Save `random_state(seed=step)` from one rank."""
    state = random_state(architecture, step if seed is None else seed)
    with Saver(root, files or {}, retention) as saver:
        return saver.save(described(step, architecture), whole_pieces(state), ephemeral=ephemeral)


def read_state(checkpoint):
    shapes = checkpoint.architecture.tensor_shapes()
    return {
        (kind, name): checkpoint.read(name, whole_box(shapes[name]), kind)
        for kind, stored in checkpoint.tensors.items()
        for name in stored
    }


def read_weights(checkpoint):
    return {name: tensor for (kind, name), tensor in read_state(checkpoint).items() if kind == "weights"}


def safetensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assembled_from_shards(folder, architecture):
    """A checkpoint's state from the safetensors library and the keys alone, as the format's description has it."""
    state = {}
    for key, part in safetensors_in(folder).items():
        kind, name, box = re.fullmatch(r"(\w+)/(.+)\[(.+)\]", key).groups()
        empty = torch.full(architecture.tensor_shapes()[name], torch.nan, dtype=part.dtype)
        state.setdefault((kind, name), empty)[tuple(slice(*map(int, side.split(":"))) for side in box.split(","))] = (
            part
        )
    return state


def assert_same(found, expected):
    """Bit for bit, types included."""
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype and torch.equal(found[key], tensor), key


def steps_in(root):
    return sorted(int(path.name[5:]) for path in root.glob("iter_" + "[0-9]" * 7))


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def script(main, *arguments):
    """Run a `$repo` script's `main` in this process, and give what it printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        main([str(argument) for argument in arguments])
    return printed.getvalue()
