"""Writes the C++ overrides with which our Work passes each virtual method on to the backend's.

torch adds such methods with most releases, so they are taken from the installed header.
"""

import re

_COMMENT = re.compile(r"//.*?$|/\*.*?\*/", re.MULTILINE | re.DOTALL)
_CLASS = re.compile(r"^class [^;{]*\bWork\b[^;{]*\{(.*?)^\};", re.MULTILINE | re.DOTALL)
_ACCESS = re.compile(r"^\s*(public|protected|private):", re.MULTILINE)
_VIRTUAL = re.compile(r"\bvirtual\s+([^;{~]*?[\s&*>])(\w+)\s*\(")
_QUALIFIERS = re.compile(r"(\s*\b(const|noexcept)\b)*")
_OPENING, _CLOSING = "([{<", ")]}>"


def overrides(header: str) -> str:
    """Returns the members of `ForwardingWork` in tracked_call.h, given the text of Work.hpp."""
    body = _CLASS.search(_COMMENT.sub("", header))
    _, *sections = _ACCESS.split(body[1] if body else "")
    by_access = zip(sections[::2], sections[1::2], strict=True)
    public = "".join(text for access, text in by_access if access == "public")
    return "".join(_override(m[1], m[2], public[m.end() :]) for m in _VIRTUAL.finditer(public))


def _override(result: str, name: str, rest: str) -> str:
    declared, rest = _parameters(rest)
    qualifiers = _QUALIFIERS.match(rest)
    # A parameter may lack a name, so the compiler is asked for its type.
    types = [f"Parameter<void({parameter})>::Type" for parameter in declared]
    parameters = ", ".join(f"{type} p{i}" for i, type in enumerate(types))
    arguments = ", ".join(f"std::forward<decltype(p{i})>(p{i})" for i in range(len(types)))
    signature = f"{result}{name}({parameters}){qualifiers[0] if qualifiers else ''}"
    return f"{signature} override {{ return work_->{name}({arguments}); }}\n"


def _parameters(text: str) -> tuple[list[str], str]:
    """Returns the parameters that `text` begins with, without defaults, and the text after them."""
    parameters, depth, begin = [], 0, 0
    for position, character in enumerate(text):
        if depth == 0 and character in ",)":
            parameters.append(text[begin:position].partition("=")[0].strip())
            begin = position + 1
            if character == ")":
                break
        depth += (character in _OPENING) - (character in _CLOSING)
    return [parameter for parameter in parameters if parameter not in ("", "void")], text[begin:]
