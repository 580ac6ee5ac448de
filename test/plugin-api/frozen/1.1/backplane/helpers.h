/* Small conveniences for plugins. They are no part of the ABI. */
#ifndef BACKPLANE_HELPERS_H
#define BACKPLANE_HELPERS_H

#include <stdio.h>

#include "backplane/plugin.h"

/* Whether a struct that opens with its size, as the other side compiled it, has a field. */
#define BP_HAS_FIELD(type, pointer, field)                                                         \
    ((pointer)->struct_size >= offsetof(type, field) + sizeof((pointer)->field))

static inline const void *bp_element(const bp_array *array, uint32_t index) {
    return (const char *)array->data + (size_t)index * array->stride;
}

static inline const bp_node *bp_graph_node(const bp_graph *graph, uint32_t index) {
    return (const bp_node *)bp_element(&graph->nodes, index);
}

static inline const bp_value *bp_graph_value(const bp_graph *graph, uint32_t index) {
    return (const bp_value *)bp_element(&graph->values, index);
}

static inline const bp_weight_info *bp_graph_weight(const bp_graph *graph, uint32_t index) {
    return (const bp_weight_info *)bp_element(&graph->weights, index);
}

static inline const bp_cache_info *bp_graph_cache(const bp_graph *graph, uint32_t index) {
    return (const bp_cache_info *)bp_element(&graph->caches, index);
}

/* The place of a value among a graph's inputs or outputs, or BP_NONE. */
static inline uint32_t bp_find_port(const bp_array *ports, uint32_t value) {
    for (uint32_t i = 0; i < ports->count; ++i) {
        if (*(const uint32_t *)bp_element(ports, i) == value) {
            return i;
        }
    }
    return BP_NONE;
}

static inline uint32_t bp_row_count(const bp_value *value, const bp_step *step) {
    return value->rows == BP_ROWS_SELECTED ? step->selected_count : step->token_count;
}

static inline uint32_t bp_max_row_count(const bp_value *value, const bp_graph *graph) {
    return value->rows == BP_ROWS_SELECTED ? graph->max_selected : graph->max_tokens;
}

/* The pages of one sequence of a step. */
static inline const uint32_t *bp_pages(const bp_step *step, uint32_t page_table,
                                       uint32_t sequence) {
    return step->page_tables +
           ((size_t)page_table * step->sequence_count + sequence) * step->page_stride;
}

/* Whether a sequence with so many tokens in the step asks for the history of its state. */
static inline bool bp_wants_history(const bp_step *step, uint32_t page_table, uint32_t sequence,
                                    uint32_t tokens) {
    return tokens >= 2 && tokens <= BP_MAX_HISTORY + 1 && tokens <= step->page_stride &&
           bp_pages(step, page_table, sequence)[1] != BP_NONE;
}

static inline uint64_t bp_weight_bytes(const bp_weight_info *info) {
    return bp_row_bytes(info->type, info->columns) * info->rows * info->depth;
}

/* return bp_fail(error, BP_FAILED, "why"); */
static inline bp_status bp_fail(bp_error *error, bp_status status, const char *message) {
    (void)snprintf(error->message, sizeof error->message, "%s", message);
    return status;
}

#endif
