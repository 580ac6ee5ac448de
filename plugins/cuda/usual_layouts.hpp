// The kernels for one token and for routers take only microseconds, and each further layout in
// their code costs them time. So they come twice: for the usual layouts, and as NAME_any for all.
#pragma once

#include "weight_layouts.hpp"

namespace backplane::cuda {

// These make up the files that people run most. The list is short, so that choosing takes no table.
constexpr bool is_usual(bp_type layout) {
    return layout == BP_TYPE_F32 || layout == BP_TYPE_F16 || layout == BP_TYPE_Q8_0 ||
           layout == BP_TYPE_Q4_K || layout == BP_TYPE_Q6_K || layout == BP_TYPE_MXFP4;
}

} // namespace backplane::cuda
