/* Lists the devices, and continues a text.
 *
 *     cc generate.c $(pkg-config --cflags --libs backplane) -o generate
 *     ./generate MODEL "Once upon a time"
 */
#include <stdio.h>
#include <string.h>

#include <backplane/backplane.h>

static void print_message(void *stream, uint32_t level, const char *message) {
    fprintf(stream, "%s%s\n", level == BP_LOG_WARNING ? "warning: " : "", message);
}

static bool print_chunk(void *stream, const bp_chunk *chunk) {
    fwrite(chunk->text, 1, chunk->text_size, stream);
    return fflush(stream) == 0;
}

static bp_status continue_text(bp_model *model, const char *text, bp_error *error) {
    bp_tokens *prompt = NULL;
    bp_status status = bp_tokenize(model, text, strlen(text), 0, &prompt, error);
    if (status == BP_OK) {
        const bp_request request = {.struct_size = sizeof request,
                                    .prompt = prompt->ids,
                                    .prompt_count = prompt->count,
                                    .on_chunk = print_chunk,
                                    .context = stdout,
                                    .max_tokens = 32};
        status = bp_generate(model, &request, NULL, error);
        putchar('\n');
    }
    bp_tokens_free(prompt);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "Usage: %s MODEL TEXT\n", argv[0]);
        return 2;
    }
    bp_set_log(print_message, stderr, BP_LOG_INFO);

    bp_error error;
    bp_runtime *runtime = NULL;
    bp_model *model = NULL;
    bp_status status = bp_runtime_open(NULL, &runtime, &error);
    if (status == BP_OK) {
        const bp_device_info *device = NULL;
        for (size_t index = 0; (device = bp_runtime_device(runtime, index)); ++index) {
            fprintf(stderr, "%s (%s): %s\n", device->id, device->plugin, device->description);
        }
        status = bp_model_load(runtime, argv[1], NULL, &model, &error);
    }
    if (status == BP_OK) {
        status = continue_text(model, argv[2], &error);
    }
    if (status != BP_OK) {
        fprintf(stderr, "error: %s\n", error.message);
    }
    bp_model_free(model);
    bp_runtime_free(runtime);
    return status == BP_OK ? 0 : 1;
}
