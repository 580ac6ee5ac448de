/* A whole plugin. It multiplies by F32 matrices, and the host gives every other node to the CPU.
 *
 *     cmake -B build && cmake --build build
 *     backplane check-plugin build/example.so
 */
#include <stdlib.h>
#include <string.h>

#include "backplane/helpers.h"

struct bp_session {
    char unused; /* a real device keeps its threads or streams here */
};

struct bp_weight {
    bp_weight_info info;
    float elements[];
};

typedef struct matmul {
    const bp_weight *matrix;
    const bp_weight *bias;     /* or NULL */
    bp_value shape;            /* of the result */
    uint32_t input_port;       /* BP_NONE if an earlier matmul makes the input, */
    const float *input_result; /* which is then here */
    uint32_t output_port;      /* BP_NONE if the host never asks for the result */
    float *result;
} matmul;

struct bp_program {
    uint32_t count;
    matmul matmuls[];
};

static bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node) {
    (void)device;
    return node->op == BP_OP_MATMUL && node->flags == 0 &&
           bp_graph_weight(graph, node->weights[0])->type == BP_TYPE_F32;
}

static bp_status open_session(const bp_device *device, const bp_session_options *options,
                              bp_session **session, bp_error *error) {
    (void)device;
    (void)options;
    *session = malloc(sizeof **session);
    return *session ? BP_OK : bp_fail(error, BP_OUT_OF_MEMORY, "no memory for a session");
}

static void close_session(bp_session *session) {
    free(session);
}

static bp_status create_weight(bp_session *session, const bp_weight_info *info,
                               const bp_weight_source *source, bp_weight **weight,
                               bp_error *error) {
    (void)session;
    const uint64_t size = bp_weight_bytes(info);
    bp_weight *copy = malloc(sizeof *copy + size);
    if (!copy) {
        return bp_fail(error, BP_OUT_OF_MEMORY, "no memory for a weight");
    }
    copy->info = *info;
    const bp_status status = source->read(source->context, 0, size, copy->elements, error);
    if (status != BP_OK) {
        free(copy);
        return status;
    }
    *weight = copy;
    return BP_OK;
}

static void destroy_weight(bp_weight *weight) {
    free(weight);
}

static void destroy_program(bp_program *program) {
    for (uint32_t i = 0; i < program->count; ++i) {
        free(program->matmuls[i].result);
    }
    free(program);
}

/* The graph is only borrowed, so the program notes all that it will need of it. */
static bp_status compile(bp_session *session, const bp_graph *graph, bp_weight *const *weights,
                         bp_cache *const *caches, bp_program **program, bp_error *error) {
    (void)session;
    (void)caches;
    bp_program *made = calloc(1, sizeof *made + graph->nodes.count * sizeof(matmul));
    if (!made) {
        return bp_fail(error, BP_OUT_OF_MEMORY, "no memory for a program");
    }
    for (uint32_t i = 0; i < graph->nodes.count; ++i) {
        const bp_node *node = bp_graph_node(graph, i);
        matmul *m = &made->matmuls[made->count++];
        m->matrix = weights[node->weights[0]];
        m->bias = node->weights[1] == BP_NONE ? NULL : weights[node->weights[1]];
        m->shape = *bp_graph_value(graph, node->output);
        m->input_port = bp_find_port(&graph->inputs, node->inputs[0]);
        m->output_port = bp_find_port(&graph->outputs, node->output);
        for (uint32_t earlier = 0; earlier < i; ++earlier) {
            if (bp_graph_node(graph, earlier)->output == node->inputs[0]) {
                m->input_result = made->matmuls[earlier].result;
            }
        }
        m->result = calloc(bp_max_row_count(&m->shape, graph), m->shape.width * sizeof(float));
        if (!m->result) {
            destroy_program(made);
            return bp_fail(error, BP_OUT_OF_MEMORY, "no memory for a matmul's result");
        }
    }
    *program = made;
    return BP_OK;
}

static void multiply(const matmul *m, const float *x, float *y) {
    const size_t columns = m->matrix->info.columns;
    for (size_t r = 0; r < m->shape.width; ++r) {
        float sum = m->bias ? m->bias->elements[r] : 0;
        for (size_t c = 0; c < columns; ++c) {
            sum += m->matrix->elements[r * columns + c] * x[c];
        }
        y[r] = sum;
    }
}

/* Does all the work at once, so the plugin needs no `wait`. */
static bp_status submit(bp_program *program, const bp_step *step, bp_error *error) {
    (void)error;
    for (const matmul *m = program->matmuls; m < program->matmuls + program->count; ++m) {
        const float *x = m->input_port == BP_NONE ? m->input_result : step->inputs[m->input_port];
        for (size_t row = 0; row < bp_row_count(&m->shape, step); ++row) {
            multiply(m, x + row * m->matrix->info.columns, m->result + row * m->shape.width);
        }
        if (m->output_port != BP_NONE && step->output_rows[m->output_port] > 0) {
            memcpy(step->outputs[m->output_port], m->result,
                   sizeof(float) * step->output_rows[m->output_port] * m->shape.width);
        }
    }
    return BP_OK;
}

static const bp_device example_device = {
    .struct_size = sizeof(bp_device),
    .kind = BP_KIND_ACCELERATOR,
    .family = "example",
    .description = "F32 matmuls in plain C",
};

static const bp_device *const example_devices[] = {&example_device};

static const bp_plugin example_plugin = {
    .struct_size = sizeof(bp_plugin),
    .abi_major = BP_ABI_MAJOR,
    .abi_minor = BP_ABI_MINOR,
    .name = "example",
    .device_count = 1,
    .devices = example_devices,
    .supports = supports,
    .open_session = open_session,
    .close_session = close_session,
    .create_weight = create_weight,
    .destroy_weight = destroy_weight,
    .compile = compile,
    .destroy_program = destroy_program,
    .submit = submit,
};

BP_PLUGIN_ENTRY(host) {
    if (!(host->wanted_kinds & BP_KIND_ACCELERATOR)) {
        host->explain(host, "no accelerator was asked for", NULL);
        return NULL;
    }
    return &example_plugin;
}
