// The byte dot product on x86 without VNNI, at the width of the vector layer that includes it.
#pragma once

constexpr bool kPairsSaturate = true;

// In assembly because GCC reorders the sums of a tile until they spill.
inline Ints dot_bytes(Ints sum, Ints weights, Ints inputs) {
  Ints pairs;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(pairs)
      : "v"(weights), "v"(inputs), "v"(Ints{} + 0x00010001));
  return sum;
}
