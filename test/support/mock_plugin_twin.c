/* A careless plugin: it exports a name that every copy of it has too, and counts the calls to it.
 * A copy that ends up with another's function declines. */
#include "backplane/plugin.h"

bp_plugin_reg_fn example_reg;

static int calls_so_far;

int count_call(void) {
    return ++calls_so_far;
}

BP_PLUGIN_ENTRY(host) {
    return count_call() == 1 ? example_reg(host) : NULL;
}
