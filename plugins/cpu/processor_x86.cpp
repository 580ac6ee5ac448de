#include "machine.hpp"

#include <cstdint>
#include <cstring>

#include <cpuid.h>

namespace backplane::cpu {
namespace {

// GCC and Clang have different names for these.
constexpr uint32_t kAmxBf16 = 1U << 22;
constexpr uint32_t kAmxTile = 1U << 24;

struct Leaf {
    uint32_t eax, ebx, ecx, edx;
};

// All zeros for a leaf that the processor lacks.
Leaf leaf(uint32_t number, uint32_t subleaf = 0) {
    Leaf result{};
    __get_cpuid_count(number, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

// XCR0, which can only be read where the operating system has switched XSAVE on.
uint32_t saved_registers(const Leaf &basic) {
    uint32_t low = 0;
    if (basic.ecx & bit_OSXSAVE) {
        asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
    }
    return low;
}

} // namespace

std::vector<Feature> processor_features() {
    const Leaf basic = leaf(1);
    const Leaf extended = leaf(7);
    const Leaf further = extended.eax >= 1 ? leaf(7, 1) : Leaf{};
    const uint32_t saved = saved_registers(basic);
    const bool ymm = (saved & 0x06) == 0x06;
    const bool zmm = (saved & 0xe6) == 0xe6;
    const bool tmm = (saved & 0x60000) == 0x60000;
    const auto has = [](uint32_t word, uint32_t bit) { return (word & bit) != 0; };
    return {
        {"sse2", has(basic.edx, bit_SSE2), true},
        {"avx", has(basic.ecx, bit_AVX), ymm},
        {"avx2", has(extended.ebx, bit_AVX2), ymm},
        {"fma", has(basic.ecx, bit_FMA), ymm},
        {"f16c", has(basic.ecx, bit_F16C), ymm},
        {"avxvnni", has(further.eax, bit_AVXVNNI), ymm},
        {"avx512f", has(extended.ebx, bit_AVX512F), zmm},
        {"avx512dq", has(extended.ebx, bit_AVX512DQ), zmm},
        {"avx512bw", has(extended.ebx, bit_AVX512BW), zmm},
        {"avx512vl", has(extended.ebx, bit_AVX512VL), zmm},
        {"avx512vnni", has(extended.ecx, bit_AVX512VNNI), zmm},
        {"amx-tile", has(extended.edx, kAmxTile), tmm},
        {"amx-bf16", has(extended.edx, kAmxBf16), tmm},
    };
}

std::string processor_name() {
    const Leaf leaves[] = {leaf(0x80000002), leaf(0x80000003), leaf(0x80000004)};
    char padded[sizeof leaves + 1] = {};
    std::memcpy(padded, leaves, sizeof leaves);
    std::string name = padded;
    name.erase(name.find_last_not_of(' ') + 1);
    name.erase(0, name.find_first_not_of(' '));
    return name.empty() ? "x86-64 processor" : name;
}

} // namespace backplane::cpu
