"""The values of `format` that are enforced, each as a pattern. Any other value is an annotation."""

_HEX = "[0-9a-fA-F]"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"  # many parsers refuse a leap second, and a small t or z
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{_SHORTENED}|(({_GROUP}:){{6}}|::({_GROUP}:){{0,5}}){_IPV4})"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"
_POINTER = "(/([^/~]|~[01])*)*"

_NON_ASCII = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"


def _address(letters: str, *, relative: bool) -> str:
    """RFC 3986, with `letters` beside the unreserved characters."""

    def char(others: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{others}-]|%{_HEX}{_HEX})"

    authority = rf"//({char(':')}*@)?(\[{_IPV6}\]|{char('')}*)(:\d*)?(/{char(':@/')}*)?"
    path = f"{char(':@')}{char(':@/')}*"
    absolute = rf"[a-zA-Z][a-zA-Z\d+.-]*:({authority}|/?({path})?)"
    local = f"{authority}|/({path})?|({char('@')}+(/{char(':@/')}*)?)?"
    return rf"({absolute}{f'|{local}' if relative else ''})(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


def _expression(depth: int) -> str:
    """The regular expressions that every dialect reads, with groups nested this deep."""
    escape = r"\\[dDwWsSnrt!-/:-@\[-`{-~]"
    bracket = rf"\[\^?(a-[fz]|A-[FZ]|[01]-9|[^\\\[\]^-]|{escape})+-?\]"
    group = rf"|\((\?:)?{_expression(depth - 1)}\)" if depth else ""
    count = r"([*+?]|\{\d{1,3},?\}|\{\d,[1-9]\d{1,2}\}|\{[01],[1-9]\})"
    return rf"([$^|]|([^\\\[\](){{}}*+?$^|]|{escape}|{bracket}{group})({count}\??)?)*"


_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"
_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": r"[^\s@]+@[^\s@.]+(\.[^\s@.]+)+",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",  # Pydantic's, as are the numbered UUIDs
    "uri": _address("", relative=False),
    "uri-reference": _address("", relative=True),
    "iri": _address(_NON_ASCII, relative=False),
    "iri-reference": _address(_NON_ASCII, relative=True),
    "uri-template": rf"([\w!#$&(-/:;=?@\[\]~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": _expression(2),
}
FORMATS = {name: f"^({body})$" for name, body in _BODIES.items()}
