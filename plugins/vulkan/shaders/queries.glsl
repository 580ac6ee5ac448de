// Which queries and positions a workgroup of flash attention takes.

uvec4 run;
uint head;
uint first_query; // within the run: token * group size + member

// A token with chosen blocks is a run of its own. Its positions count through those blocks and then
// through its unfinished one, and stored_position finds them in the cache.
uint listed_blocks;
uint unfinished_block;

// False where its run has none left for it. Late queries see the most, and go first.
bool find_queries() {
    run = args.runs.at[gl_WorkGroupID.y];
    head = gl_WorkGroupID.x % kHeadCount;
    const uint number = (gl_NumWorkGroups.x - 1 - gl_WorkGroupID.x) / kHeadCount;
    if (kKind == kBlocks) {
        const uint shares = divide_up(kGroupSize, kQueries); // of a token's queries
        const uint token = number / shares;
        const uint length = run.z + token + 1;
        const bool has_token = token < run.y;
        first_query = number % shares * kQueries;
        unfinished_block = length / kBlockSize;
        listed_blocks = min(unfinished_block, kChosenBlocks);
        run = uvec4(run.x + token, 1, listed_blocks * kBlockSize + length % kBlockSize - 1, run.w);
        return has_token;
    }
    run.z = kKind == kEncoder ? run.x : run.z;
    first_query = number * kQueries;
    return first_query < run.y * kGroupSize;
}

uint stored_position(uint position) {
    if (kKind != kBlocks) {
        return position;
    }
    const uint place = position / kBlockSize;
    const float listed = args.extra.at[run.x * kChosenBlocks + min(place, kChosenBlocks - 1)];
    return (place < listed_blocks ? uint(listed) : unfinished_block) * kBlockSize + position % kBlockSize;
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
    if (kKind == kLatent && element >= kHeadSize) {
        const uint rest = element - kHeadSize;
        return rest < kRotatedSize ? args.scale * args.extra.at[index_of(query) * kRotatedSize + rest] : 0;
    }
    const float x = rotated(Rotation(kQueryPairs, args.query_rope_scale), args.query_angles, run.x + token_of(query),
                            args.queries, index_of(query) * kHeadSize, min(element, kHeadSize - 1));
    return element < kHeadSize ? args.scale * x : 0;
}

// Neither of these falls from one token to the next. An encoder's run is a whole sequence.
uint oldest_visible(uint position) {
    const uint oldest = args.window != 0 && position >= args.window ? position + 1 - args.window : 0;
    return kKind == kEncoder ? max(oldest, run.z) : oldest;
}

uint latest_visible(uint position) {
    const uint token = position - run.z;
    if (kKind == kEncoder) {
        return position + min(run.y - 1 - token, args.window - 1); // a window of 0 wraps, and hides nothing
    }
    return kKind == kAhead ? position + uint(args.extra.at[run.x + token]) : position;
}

struct Context {
    uint oldest; // that any of the queries sees
    uint latest;
    uint begin;  // of this split, which has whole tiles
    uint end;
};

Context split_context(uint tile) {
    const uint oldest = oldest_visible(run.z + token_of(0));
    const uint latest = latest_visible(run.z + token_of(kQueries - 1));
    const uint split_length = divide_up(latest / tile + 1 - oldest / tile, args.split_count) * tile;
    const uint begin = oldest / tile * tile + gl_WorkGroupID.z * split_length;
    return Context(oldest, latest, begin, min(begin + split_length, latest + 1));
}
