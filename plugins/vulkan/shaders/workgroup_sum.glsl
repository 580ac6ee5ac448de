// For a shader that has declared the size of its workgroup, a multiple of 16.

shared float shares[gl_WorkGroupSize.x];
shared float sixteenths[16];

float workgroup_sum(float share) {
    const uint thread = gl_LocalInvocationID.x;
    shares[thread] = share;
    barrier();
    if (thread < 16) {
        float sum = 0;
        [[unroll]] for (uint i = 0; i < gl_WorkGroupSize.x; i += 16) {
            sum += shares[i + thread];
        }
        sixteenths[thread] = sum;
    }
    barrier();
    float sum = 0;
    [[unroll]] for (uint i = 0; i < 16; ++i) {
        sum += sixteenths[i];
    }
    return sum;
}
