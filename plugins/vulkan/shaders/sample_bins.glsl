// A histogram of weights in shared memory, and the search for the bin in which a cut falls.

shared uvec2 bins[kScoreBins];
shared uvec2 thread_sums[kThreads];
shared uvec2 sixteenth_sums[16];
shared uint found_bin;
shared uvec2 found_target;

const uint kBinsEach = kScoreBins / kThreads;

void clear_bins() {
    for (uint bin = gl_LocalInvocationID.x; bin < kScoreBins; bin += kThreads) {
        bins[bin] = uvec2(0);
    }
    barrier();
}

// Returns the weight above this invocation's own bins, and gives that of all.
uvec2 scan_bins(out uvec2 total) {
    const uint thread = gl_LocalInvocationID.x;
    const uint sixteenth = kThreads / 16;
    barrier();
    uvec2 sum = uvec2(0);
    for (uint i = 0; i < kBinsEach; ++i) {
        sum = add(sum, bins[thread * kBinsEach + i]);
    }
    thread_sums[thread] = sum;
    barrier();
    uvec2 above = uvec2(0);
    [[unroll]] for (uint i = 0; i < sixteenth; ++i) {
        above = add(above, uint(i < thread % sixteenth) * thread_sums[thread - thread % sixteenth + i]);
    }
    if (thread % sixteenth == sixteenth - 1) {
        sixteenth_sums[thread / sixteenth] = add(above, sum);
    }
    if (thread == 0) {
        found_bin = 0;
    }
    barrier();
    total = uvec2(0);
    [[unroll]] for (uint i = 0; i < 16; ++i) {
        above = i == thread / sixteenth ? add(above, total) : above;
        total = add(total, sixteenth_sums[i]);
    }
    return above;
}

// Returns the bin in which the running sum exceeds the target, or else the last that holds
// anything. The weight of the bins above it is taken from the target.
uint find_bin(uvec2 above, inout uvec2 target) {
    uint own = 0;
    uvec2 left = target;
    for (uint i = 0; i < kBinsEach; ++i) {
        const uint bin = gl_LocalInvocationID.x * kBinsEach + i;
        if (bins[bin] != uvec2(0) && !is_below(target, above)) {
            own = bin;
            left = subtract(target, above);
        }
        above = add(above, bins[bin]);
    }
    atomicMax(found_bin, own);
    barrier();
    const uint found = found_bin;
    if (found / kBinsEach == gl_LocalInvocationID.x) {
        found_target = left;
    }
    barrier();
    target = found_target;
    return found;
}
