#include "architectures.hpp"

namespace backplane {

ValueId attend(ModelBuilder &g, ValueId x, const QueryKeySteps &steps) {
    const auto prepared = [&](ValueId heads, std::string_view norm, ValueId factors) {
        heads = steps.has_norms ? g.rms_norm(heads, norm) : heads;
        heads = factors.index != BP_NONE ? g.scale_rows(heads, factors) : heads;
        return steps.rope ? (*steps.rope)(g, heads) : heads;
    };
    const ValueId q = prepared(g.linear(x, ".attn_q"), ".attn_q_norm", steps.query_factors);
    const ValueId k = prepared(g.linear(x, ".attn_k"), ".attn_k_norm", {}); // [T, G*d]
    const ValueId v = g.linear(x, ".attn_v");                               // [T, G*d]
    return g.self_attention(q, k, v, g.attention_shape());                  // [T, H*d]
}

} // namespace backplane
