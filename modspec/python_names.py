"""The names that generated code cannot give to a user's parts."""

import keyword
import re
from collections.abc import Container

IMPORTS = {
    "typing": ("cast",),
    "torch": ("Tensor", "nn"),
    "._runtime.nn.attention": ("attend", "merge_heads", "split_heads"),
    "._runtime.nn.batch_norm": ("BatchNorm",),
    "._runtime.nn.cache": ("NO_CACHE", "Cache", "CacheScope"),
    "._runtime.nn.experts": ("ExpertLinear", "choose", "combine", "dispatch"),
    "._runtime.nn.functional": (
        "all_channels",
        "append",
        "broadcast",
        "full_precision",
        "mix",
        "patches",
        "similarity",
        "softcap",
        "unembed",
        "unpatches",
    ),
    "._runtime.nn.inputs": ("check_inputs",),
    "._runtime.nn.layers": ("Bias", "BiasedEmbedding", "Gain", "Learned"),
    "._runtime.nn.matvec": ("speed_up_decoding",),
    "._runtime.nn.model": ("NormedModel",),
    "._runtime.nn.padding": ("masked_mean", "select", "zero_padding"),
    "._runtime.nn.recurrence": ("GRU", "scan"),
    "._runtime.nn.rotary": ("Stretch", "rope"),
    "._runtime.nn.sequence": ("CausalConv1d", "Positions", "TimeConv1d"),
    ".plan": ("PARALLELISM", "PARAMS", "WEIGHTS"),
}
"""What a generated `model.py` may import by name, besides `torch` and `F`."""

GLOBALS = frozenset(
    {"torch", "F", "self", "model", "optimizer", "plan", "Modular", "ModularOptimizer"}
    | {name for names in IMPORTS.values() for name in names}
    | {
        "cache",
        "staticmethod",
        "range",
        "enumerate",
        "super",
        "tuple",
        "l",
        "I",
        "O",
    }  # Linters refuse the last three as ambiguous.
    | set(keyword.kwlist)
)

NOT_FOR_MODELS = GLOBALS - {
    name
    for module, names in IMPORTS.items()
    if module.startswith("._runtime") and not module.endswith((".cache", ".model"))
    for name in names
}
"""A model may take the name of a function or a layer, which is then imported under another."""

ATTRIBUTES = frozenset(keyword.kwlist) | frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad dual_norm dualize modular_norm new_cache
    normalize parallel_plan reset_parameters weight_plan
    """.split()  # noqa: SIM905
)
"""Python's keywords, and what every generated module already has as an attribute."""


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()


def camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


def unused(stem: str, taken: Container[str], reserved: Container[str] = GLOBALS) -> str:
    """`stem`, numbered if need be, as a name for a class or a variable."""
    name, number = stem, 1
    while name in taken or name in reserved:
        number += 1
        name = f"{stem}{number}"
    return name
