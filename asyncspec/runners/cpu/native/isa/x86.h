// What all of x86's instruction sets do alike, at their own width. Each includes this file inside its namespace, having
// set kVnni. The products are in assembly because, given the intrinsics, GCC copies sums about and runs out of
// registers.

constexpr int kLevelBias = kVnni ? 128 : 0;  // vpdpbusd takes one side as unsigned
constexpr bool kRangesDiffer = !kVnni;

// Without VNNI, two products of bytes are summed in 16 bits, and then two such sums in 32.
Ints add_halves(Ints halves) {
  asm("vpmaddwd %1, %0, %0" : "+v"(halves) : "vm"(Ints{} + 0x10001));
  return halves;
}

// The sums of narrow levels stay in 16 bits until the end, and so does their start: one for the first two inputs of
// each quad, and one for the other two. They may wrap around on the way.
template <Range kRange>
Ints end_quads(Ints sums) {
  return kRange == Range::narrow ? add_halves(sums) : sums;
}

template <Range kRange>
Ints add_quads(Ints sums, Ints levels, Ints inputs) {
  if constexpr (kVnni) {
    asm(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(inputs));
  } else if constexpr (kRange == Range::any) {
    return add_quads<Range::positive>(sums, magnitudes(levels), with_signs(inputs, levels));
  } else if constexpr (Ints halves; kRange == Range::narrow) {
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(halves) : "v"(levels), "v"(inputs));
  } else {
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(halves)
        : "v"(levels), "v"(inputs), "vm"(Ints{} + 0x10001));
  }
  return sums;
}

Sums add_products(Sums sums, Pairs a, Pairs b) {
  if constexpr (Pairs products; kVnni) {
    asm(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  } else {
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  }
  return sums;
}

Ints repeat_quad(int32_t quad) { return Ints(repeat_pair(quad)); }
Ints total(Sums sums) { return sums; }

Ints look_up(Ints table, Ints codes) {
  asm("vpshufb %0, %1, %0" : "+v"(codes) : "v"(table));
  return codes;
}
