static void write_valid(const ${prefix}_range *valid) {
    for (int i = 0; i < OUTPUTS; i++)
        for (size_t k = 0; k < valid[i].count; k++) write_frame(&outputs[i], valid[i].first + k);
}

static void process(void) {
    ${prefix}_range valid[OUTPUTS];
    size_t waiting = 0;
    for (int i = 0; i < INPUTS; i++)
        if (!inputs[i].has_time) read_frame(&inputs[i], 0);
    for (size_t length = 0; has_more_input(length); length++) {
        for (int i = 0; i < INPUTS; i++)
            if (inputs[i].has_time) read_frame(&inputs[i], waiting);
        if (++waiting == ${PREFIX}_CHUNK) {
            check(${prefix}_push(memory$given$results));
            write_valid(valid);
            waiting = 0;
        }
    }
    check(${prefix}_end(memory, waiting$given));
    while (${prefix}_pending(memory)) {
        check(${prefix}_drain(memory$results));
        write_valid(valid);
    }
}
