#include "budget.hpp"

#include "error.hpp"

namespace backplane::jinja {
namespace {

// Every operation on a string or a list spends, so a parameter would have to reach all of them.
thread_local uint64_t allowed_steps = UINT64_MAX;
thread_local uint64_t spent_steps = 0;

} // namespace

Budget::Budget(uint64_t steps) {
    allowed_steps = steps;
    spent_steps = 0;
}

Budget::~Budget() {
    allowed_steps = UINT64_MAX;
    spent_steps = 0;
}

void spend(uint64_t steps) {
    if (steps > allowed_steps - spent_steps) {
        throw Error("rendering takes more than the limit of {} steps", allowed_steps);
    }
    spent_steps += steps;
}

void check_nesting(uint32_t depth, uint32_t limit) {
    if (depth > limit) {
        throw Error("the nesting is deeper than the limit of {} levels", limit);
    }
}

} // namespace backplane::jinja
