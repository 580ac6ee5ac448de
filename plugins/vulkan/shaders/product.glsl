// What the two product shaders share. The arguments are LinearArguments of shader_arguments.hpp.

layout(constant_id = 0) const uint kMainType = 0;
layout(constant_id = 1) const uint kGateType = 0; // the same where there is no gate

layout(push_constant) uniform Arguments {
    Words strips;
    Floats bias;
    Words4 operand;
    Words gate_strips;
    Floats gate_bias;
    Words4 gate_operand;
    Floats residual;
    Floats results;
    uint rows;
    uint result_stride;
    uint tokens;
    uint group_count; // in a row
    uint activation;
} args;

// Bias, activation and residual, in the order of plugin::Projection.
void finish(uint token, uint row, float sum, float gate) {
    if (IS_GIVEN(args.bias)) {
        sum += args.bias.at[row];
    }
    if (IS_GIVEN(args.gate_bias)) {
        gate += args.gate_bias.at[row];
    }
    const bool gated = IS_GIVEN(args.gate_strips);
    sum = activate(args.activation, gated ? gate : sum) * (gated ? sum : 1);
    const uint index = token * args.result_stride + row;
    args.results.at[index] = IS_GIVEN(args.residual) ? sum + args.residual.at[index] : sum;
}
