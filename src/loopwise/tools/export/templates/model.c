static void process(void) {
    size_t runs = 0;
    do {
        for (int i = 0; i < INPUTS; i++) read_frame(&inputs[i], 0);
        check(${prefix}_run(memory$given$results));
        for (int i = 0; i < OUTPUTS; i++) write_frame(&outputs[i], 0);
    } while (has_more_input(++runs) && (is_test || $reads_input));
}
