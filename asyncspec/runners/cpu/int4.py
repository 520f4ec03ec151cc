"""Chooses the bits of each matrix for --quantization int4, within the bytes that llama.cpp's Q4_K_M would take."""

from collections import Counter, defaultdict

from asyncspec.models.encoding import CHUNK, Field, Layout
from asyncspec.models.weight import Weight
from asyncspec.runners.cpu.roles import Place, Role

# The KL divergence, in thousandths, of SmolLM2 with only these matrices at four bits. The others stay at four.
_HARM: dict[Role, float] = {
    "down": 69,
    "head": 65,
    "value": 54,
    "up": 33,
    "gate": 16,
    "query": 9,
    "output": 8,
    "key": 8,
}
_HARM_LEFT = 1 / 4  # by a further bit


def choose_layouts(places: dict[Weight, Place]) -> dict[Place, Layout]:
    """Starts with four bits everywhere, and adds a fifth and a sixth where they remove the most harm for their size."""
    shapes = defaultdict(list)
    for weight, place in places.items():
        if place.role not in ("router", "control"):
            shapes[place].append(weight.shape)
    sizes = {place: sum(rows * columns for rows, columns in each) for place, each in shapes.items()}
    spare = sum(
        rows * (columns * _q4_k_m_bits(place.role, columns) - _four_bit_row(columns))
        for place, each in shapes.items()
        for rows, columns in each
    )
    layers, last = Counter(place.role for place in sizes), max(place.layer for place in sizes)

    def worth(step: tuple[Place, int]) -> tuple[float, int]:
        """Of equals, the first and the last layers come first."""
        place, more = step
        return _HARM[place.role] * _HARM_LEFT**more / layers[place.role] / sizes[place], abs(2 * place.layer - last)

    bits = dict.fromkeys(sizes, 4)
    steps = [(place, more) for place in sizes if place.role in _HARM for more in range(2)]
    for place, _ in sorted(steps, key=worth, reverse=True):
        if sizes[place] <= spare:
            bits[place] += 1
            spare -= sizes[place]
    return {place: _layout(count) for place, count in bits.items()}


def _layout(bits: int) -> Layout:
    return Layout(bits=bits, zero=1 << bits - 1, scale=Field("I8", 32), outer_scale=Field("F32", CHUNK), rotated=True)


def _four_bit_row(columns: int) -> int:
    return 4 * columns + -(-columns // CHUNK) * (CHUNK // 32 * 8 + 32)


def _q4_k_m_bits(role: Role, columns: int) -> float:
    """For each weight. It is wider for the head, and for nearly half of the values and down projections."""
    narrow, wide = (5.5, 8.5) if columns % CHUNK else (4.5, 6.5625)  # Q5_0 and Q8_0, or Q4_K and Q6_K
    return narrow + (wide - narrow) * {"head": 1, "value": 0.45, "down": 0.45}.get(role, 0)
