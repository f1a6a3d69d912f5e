"""Rewrites Metal source into C++ for OpenCL, keeping every line where it was."""

import re

from tests.metalsim.errors import LINE_MARK, SimulatorError, quoting

FILE_NAME = "kernel.metal"

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_KERNEL = re.compile(r"\[\[\s*kernel\s*\]\]|\bkernel\s+void\b")
_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{\n", re.DOTALL)
_INSTANTIATION = re.compile(r"^template \[\[host_name\(.* decltype\(.*\) (.*);\s*\Z", re.MULTILINE)
_PARAMETER = re.compile(r"\s*(.*?)\s*\w+ \[\[(\w+)(?:\((\d+)\))?\]\]")
_REFUSED = (
    (re.compile(r"\bfunction_constant\b"), "metal_kernel cannot set a function constant"),
    (re.compile(r"[^\x00-\x7f]"), "the source must be ASCII outside comments"),
    (re.compile(r"\blong\s+long\b|\b\d+[uU]?(?:ll|LL)\b"), "Metal has no long long"),
    (re.compile(r"\bdouble\b"), "Metal has no double"),
)

# OpenCL cannot build a temporary with a constructor marked `thread`. A constructor's name follows
# no return type.
_CONSTRUCTOR = re.compile(
    r"((?:[;{}>]|\b(?:public:|private:|METAL_FUNC|constexpr|explicit|inline))\s*"
    r"(\w+)\((?:[^()]|\([^()]*\))*\)\s*)thread\b"
)
# Nor can it bind `const thread T&` to one.
CONST_REFERENCE = re.compile(r"\b(?:const\s+thread|thread\s+const)\b(?=[\w\s:<>,]*?&)")
_BFLOAT_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)(?:bf|BF)\b")

_ALIGNMENT = r"alignas\s*\((?:[^()]|\([^()]*\))*\)|__attribute__\s*\(\(aligned\([^;]*?\)\)\)"
_VARIABLE = r"\w+(?:\s*\[[^\];]*\])*"
_THREADGROUP = re.compile(
    rf"(?P<before>(?:{_ALIGNMENT})\s*)?\bthreadgroup\s+(?P<inside>(?:{_ALIGNMENT})\s*)?"
    rf"(?P<type>(?:[\w:]+(?:<[^;=]*?>)?\s+)+?)(?P<names>{_VARIABLE}(?:\s*,\s*{_VARIABLE})*)"
    rf"\s*(?P<after>{_ALIGNMENT})?\s*;"
)

# Where each attribute lies in the runtime's Position.
_VECTORS = {
    "thread_position_in_grid": 0,
    "thread_position_in_threadgroup": 3,
    "threadgroup_position_in_grid": 6,
    "threadgroups_per_grid": 9,
    "threads_per_grid": 12,
    "grid_size": 12,
    "threads_per_threadgroup": 15,
    "dispatch_threads_per_threadgroup": 18,
    "grid_origin": 21,
}
_SCALARS = {
    "thread_index_in_threadgroup": "at[24]",
    "thread_index_in_simdgroup": "at[25]",
    "simdgroup_index_in_threadgroup": "at[26]",
    "simdgroups_per_threadgroup": "at[27]",
    "dispatch_simdgroups_per_threadgroup": "at[28]",
    "threads_per_simdgroup": "at[29]",
    "thread_execution_width": "at[29]",
    "thread_index_in_quadgroup": "at[24] % 4",
    "quadgroup_index_in_threadgroup": "at[24] / 4",
    "quadgroups_per_threadgroup": "(at[15] * at[16] * at[17] + 3) / 4",
    "dispatch_quadgroups_per_threadgroup": "(at[18] * at[19] * at[20] + 3) / 4",
}


def library(text: str) -> str:
    """Metal text that holds no kernel, such as MLX's preamble."""
    text = LINE_MARK.sub("", _without_comments(text))
    classes = set(re.findall(r"\b(?:struct|class)\s+(?:alignas\S*\s+)?(\w+)", text))
    text = _CONSTRUCTOR.sub(lambda m: m[1] if m[2] in classes else m[0], text)
    text = CONST_REFERENCE.sub(lambda m: m[0].replace("thread", ""), text)
    return _BFLOAT_LITERAL.sub(r"bfloat(\1f)", text)


def kernel(source: str) -> str:
    """The source that MLX generated, with an entry point for the runtime."""
    text = library(source)
    instance = _INSTANTIATION.search(text)
    text = text[: instance.start()] if instance else text
    _refuse_unsupported(source, text)
    signature = _SIGNATURE.search(text)
    # Only the kernel itself may declare threadgroup variables: elsewhere clang refuses them.
    body = _THREADGROUP.sub(_allocate, text[signature.end() :])
    entry = _entry(instance[1] if instance else signature[1], signature[2])
    return f'#line 1 "{FILE_NAME}"\n{text[: signature.end()]}{body}\n#line 1 "entry"\n{entry}'


def buffer_names(source: str) -> list[str]:
    """The names of the buffers in the signature that MLX generated, in order."""
    signature = list(_SIGNATURE.finditer(source))[-1]
    return re.findall(r"(\w+) \[\[buffer\(", signature[2])


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda m: m[1] or " " + "\n" * m[0].count("\n"), text)


def _refuse_unsupported(source: str, text: str) -> None:
    faults = [(pattern.search(text), reason) for pattern, reason in _REFUSED]
    kernels = list(_KERNEL.finditer(text))
    if len(kernels) > 1:
        faults.append((kernels[0], "the text must hold no [[kernel]] but the one that MLX writes"))
    for match, reason in faults:
        if match:
            line = text.count("\n", 0, match.start()) + 1
            raise SimulatorError("compile", quoting(reason, source, [line]))


def _allocate(declaration: re.Match[str]) -> str:
    """A threadgroup declaration as references to memory that the runtime shares out."""
    alignment = " ".join(filter(None, declaration.group("before", "inside", "after")))
    statements = []
    for variable in re.findall(_VARIABLE, declaration["names"]):
        name = re.match(r"\w+", variable)[0]
        holder = f"sim_{name}_holder"
        statements += [
            f"typedef {declaration['type']} sim_{name}_type{variable[len(name) :]};",
            f"struct {holder} {{ {alignment} sim_{name}_type value; }};",
            f"threadgroup sim_{name}_type& {name} = *(threadgroup sim_{name}_type*)",
            f'sim_threadgroup_memory("{name}", sizeof(sim_{name}_type), alignof({holder}));',
        ]
    return " ".join(statements).replace("\n", " ") + "\n" * declaration[0].count("\n")


def _entry(function: str, parameters: str) -> str:
    arguments = []
    for kind, attribute, index in _PARAMETER.findall(parameters.replace(",\n", "\n")):
        if attribute == "buffer" and kind.endswith("&"):
            arguments.append(f"*({kind[:-1]}*)buffers[{index}]")
        elif attribute == "buffer":
            arguments.append(f"({kind})buffers[{index}]")
        elif attribute in _VECTORS:
            first = _VECTORS[attribute]
            arguments.append(f"uint3(at[{first}], at[{first + 1}], at[{first + 2}])")
        else:
            arguments.append(_SCALARS[attribute])
    return (
        'extern "C" __attribute__((visibility("default"))) __attribute__((no_sanitize("thread")))\n'
        "void sim_entry(thread size_t* buffers, thread uint* at) {\n"
        f"  {function}({', '.join(arguments)});\n}}\n"
    )
