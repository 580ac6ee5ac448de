#include "standard_output.hpp"

#include "console.hpp"

namespace backplane {
namespace {

std::FILE *reserved = nullptr;

} // namespace

std::FILE *results() {
    return reserved ? reserved : stdout;
}

void reserve_standard_output() {
    if (!reserved) {
        reserved = divert_standard_output();
    }
}

} // namespace backplane
