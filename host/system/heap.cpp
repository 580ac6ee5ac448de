#include "heap.hpp"

#include <malloc.h>

namespace backplane {

void share_one_heap() {
#ifdef M_ARENA_MAX // only glibc has such heaps
    mallopt(M_ARENA_MAX, 1);
#endif
}

} // namespace backplane
