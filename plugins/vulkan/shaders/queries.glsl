// Which queries and positions a workgroup of flash attention takes.

uvec4 run;
uint head;
uint first_query; // within the run: token * group size + member

// False where its run has none left for it. Late queries see the most, and go first.
bool find_queries() {
    run = args.runs.at[gl_WorkGroupID.y];
    head = gl_WorkGroupID.x % kHeadCount;
    first_query = (gl_NumWorkGroups.x - 1 - gl_WorkGroupID.x) / kHeadCount * kQueries;
    return first_query < run.y * kGroupSize;
}

// Queries past the run's last repeat its token.
bool is_real(uint query) {
    return first_query + query < run.y * kGroupSize;
}

uint token_of(uint query) {
    return min((first_query + query) / kGroupSize, run.y - 1);
}

uint index_of(uint query) {
    return ((run.x + token_of(query)) * kHeadCount + head) * kGroupSize + (first_query + query) % kGroupSize;
}

// Rotated, and scaled so that its product with a key is a score. Heads are padded with zeros.
float query_element(uint query, uint element) {
    const float x = rotated(args.query_rotation, args.query_angles, run.x + token_of(query), args.queries,
                            index_of(query) * kHeadSize, min(element, kHeadSize - 1));
    return element < kHeadSize ? args.scale * x : 0;
}

uint oldest_visible(uint position) {
    return args.window != 0 && position >= args.window ? position + 1 - args.window : 0;
}

struct Context {
    uint oldest; // that any of the queries sees
    uint latest;
    uint begin;  // of this split, which has whole tiles
    uint end;
};

Context split_context(uint tile) {
    const uint oldest = oldest_visible(run.z + token_of(0));
    const uint latest = run.z + token_of(kQueries - 1);
    const uint split_length = divide_up(latest / tile + 1 - oldest / tile, args.split_count) * tile;
    const uint begin = oldest / tile * tile + gl_WorkGroupID.z * split_length;
    return Context(oldest, latest, begin, min(begin + split_length, latest + 1));
}
