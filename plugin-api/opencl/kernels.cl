// Each kernel has the name of its operation, and follows backplane/graph.h as plainly as it can.
// They are written to be read, and none is tuned.

// This mirrors `Arguments` in plugin.cpp. Values are places in the program's scratch memory, and
// the arrays of the step are places in its words.
typedef struct {
    ulong y, x0, x1, x2;
    uint rows, items; // there is a work item for each item of each row
    uint width, x0_width;
    uint type, columns; // of the first weight
    uint head_count, head_size; // of the cache
    uint parameters[3];
    uint ids, positions, sequences, selected, page_table, page_stride;
    uint chooses;
} Arguments;

#define KERNEL(name)                                                                               \
    kernel void name(global float *values, global const uint *step, global int *choices,           \
                     global const uchar *w0, global const float *w1, global half *cache,           \
                     Arguments a)

#define BEGIN                                                                                      \
    const size_t row = get_global_id(0) / a.items;                                                 \
    const uint i = get_global_id(0) % a.items;                                                     \
    if (row >= a.rows) {                                                                           \
        return;                                                                                    \
    }                                                                                              \
    global float *y = values + a.y + row * a.width;                                                \
    global const float *x0 = values + a.x0 + row * a.x0_width

// Returns an element of a matrix, which lies on the device as it does in the file.
float element(global const uchar *matrix, uint type, size_t index) {
    if (type == TYPE_F32) {
        return ((global const float *)matrix)[index];
    }
    if (type == TYPE_F16) {
        return vload_half(index, (global const half *)matrix);
    }
    global const uchar *block = matrix + index / 32 * (type == TYPE_Q8_0 ? 34 : 18);
    const uint i = index % 32;
    const int quant =
        type == TYPE_Q8_0 ? (char)block[2 + i] : (block[2 + i % 16] >> i / 16 * 4 & 15) - 8;
    return vload_half(0, (global const half *)block) * quant;
}

KERNEL(embed) {
    BEGIN;
    const int id = step[a.ids + row];
    const size_t table_row = id >= 0 ? id : choices[-1 - id]; // BP_PREVIOUS_CHOICE
    y[i] = element(w0, a.type, table_row * a.columns + i);
}

KERNEL(select_rows) {
    BEGIN;
    y[i] = values[a.x0 + (size_t)step[a.selected + row] * a.width + i];
}

KERNEL(add) {
    BEGIN;
    y[i] = x0[i] + values[a.x1 + row * a.width + i];
}

KERNEL(gated_activation) {
    BEGIN;
    y[i] = x0[i] / (1 + exp(-x0[i])) * values[a.x1 + row * a.width + i];
}

// An item is a run: the whole row, or one head.
KERNEL(rms_norm) {
    BEGIN;
    const uint first = i * a.columns;
    float squares = 0;
    for (uint c = 0; c < a.columns; ++c) {
        squares += x0[first + c] * x0[first + c];
    }
    const float factor = rsqrt(squares / a.columns + as_float(a.parameters[0]));
    for (uint c = 0; c < a.columns; ++c) {
        y[first + c] = x0[first + c] * factor * element(w0, TYPE_F32, c);
    }
}

KERNEL(matmul) {
    BEGIN;
    float sum = w1 ? w1[i] : 0;
    for (uint c = 0; c < a.columns; ++c) {
        sum += element(w0, a.type, (size_t)i * a.columns + c) * x0[c];
    }
    y[i] = sum;
}

KERNEL(rope) {
    BEGIN;
    const uint place = i % a.parameters[0]; // in its head
    if (place >= 2 * a.columns) {
        y[i] = x0[i];
        return;
    }
    const bool is_adjacent = a.parameters[1] == ROPE_ADJACENT;
    const uint pair = is_adjacent ? place / 2 : place % a.columns;
    const uint gap = is_adjacent ? 1 : a.columns;
    const bool is_second = is_adjacent ? place % 2 : place >= a.columns;
    const float angle = step[a.positions + row] * element(w0, TYPE_F32, pair);
    const float partner = is_second ? x0[i - gap] : -x0[i + gap];
    y[i] = as_float(a.parameters[2]) * (x0[i] * cos(angle) + partner * sin(angle));
}

// Returns where the keys of a position start, in the sequence of a row. Its values follow them.
size_t slot_of(global const uint *step, Arguments a, size_t row, uint position) {
    const uint sequence = step[a.sequences + row];
    const size_t page = step[a.page_table + sequence * a.page_stride + position / PAGE_TOKENS];
    return (page * PAGE_TOKENS + position % PAGE_TOKENS) * 2 * a.head_count * a.head_size;
}

// This runs before `attention`, with an item for each element of the keys.
KERNEL(store) {
    BEGIN;
    const size_t slot = slot_of(step, a, row, step[a.positions + row]);
    vstore_half(values[a.x1 + row * a.items + i], slot + i, cache);
    vstore_half(values[a.x2 + row * a.items + i], slot + a.items + i, cache);
}

// An item is a query head. The sums are rescaled whenever a higher score turns up.
KERNEL(attention) {
    BEGIN;
    const float scale = as_float(a.parameters[0]);
    const float soft_cap = as_float(a.parameters[1]);
    const uint window = a.parameters[2];
    const uint position = step[a.positions + row];
    const uint cache_head = i / (a.items / a.head_count);
    global const float *query = x0 + i * a.head_size;
    global float *sums = y + i * a.head_size;

    float highest = w0 ? element(w0, TYPE_F32, i) : -INFINITY; // a sink is one more score
    float total = w0 ? 1 : 0;
    for (uint c = 0; c < a.head_size; ++c) {
        sums[c] = 0;
    }
    for (uint j = window == 0 || position < window ? 0 : position + 1 - window; j <= position; ++j) {
        const size_t key = slot_of(step, a, row, j) + cache_head * a.head_size;
        const size_t value = key + a.head_count * a.head_size;
        float score = 0;
        for (uint c = 0; c < a.head_size; ++c) {
            score += query[c] * vload_half(key + c, cache);
        }
        score = soft_cap == 0 ? scale * score : soft_cap * tanh(scale * score / soft_cap);

        const float kept = exp(highest - max(highest, score));
        highest = max(highest, score);
        const float share = exp(score - highest);
        total = total * kept + share;
        for (uint c = 0; c < a.head_size; ++c) {
            sums[c] = sums[c] * kept + share * vload_half(value + c, cache);
        }
    }
    for (uint c = 0; c < a.head_size; ++c) {
        sums[c] /= total;
    }
}

// There is one item for each row, which keeps its best elements in order as it goes.
KERNEL(top_k) {
    BEGIN;
    const uint k = a.parameters[0];
    global float *best = y + k;
    for (uint c = 0; c < a.x0_width; ++c) {
        if (c < k || x0[c] > best[k - 1]) {
            uint place = min(c, k - 1);
            for (; place > 0 && x0[c] > best[place - 1]; --place) {
                y[place] = y[place - 1];
                best[place] = best[place - 1];
            }
            y[place] = c;
            best[place] = x0[c];
        }
    }
    float total = 0;
    for (uint c = 0; c < a.x0_width; ++c) {
        total += exp(x0[c] - best[0]);
    }
    y[2 * k] = best[0] + log(total);
    if (a.chooses) {
        choices[row] = y[0];
    }
}
