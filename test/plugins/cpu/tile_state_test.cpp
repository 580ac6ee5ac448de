#include <sys/syscall.h>
#include <unistd.h>

#include "registration.hpp"
#include "testing.hpp"

namespace {

// ARCH_GET_XCOMP_SUPP and ARCH_GET_XCOMP_PERM.
enum class TileState : long { supported = 0x1021, permitted = 0x1022 };

bool kernel_says(TileState question) {
    uint64_t components = 0;
    return syscall(SYS_arch_prctl, question, &components) == 0 && (components >> 18 & 1) != 0;
}

} // namespace

// With no other need, so that the request is made on any processor.
TEST_CASE("a variant gets the tile state from the kernel, or declines and says so") {
    using namespace backplane;
    const cpu::Kernels kernels{};
    const cpu::Registration registration(
        {.name = "tiles", .features = "sse2", .kernels = &kernels, .needs_tile_state = true});

    std::string reason;
    const bp_host host{.context = &reason,
                       .explain = [](const bp_host *self, const char *why, const char * /*hint*/) {
                           *static_cast<std::string *>(self->context) = why;
                       }};
    const bool is_offered = registration.offer(host) != nullptr;
    CHECK(is_offered == kernel_says(TileState::supported));
    CHECK(is_offered == kernel_says(TileState::permitted));
    if (!is_offered) {
        CHECK_THAT(reason, test::has_text("the kernel refused the tile state"));
    }
}
