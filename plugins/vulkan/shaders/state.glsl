// What the shaders of recurrent layers share.

// The tokens of one sequence in a step, as StepData lists them.
struct Sequence {
    uint first;
    uint count;
    bool is_new; // so its state counts as zero
    uint page;
};

Sequence sequence_of(Words sequences, Words page_table, uint index) {
    return Sequence(sequences.at[4 * index], sequences.at[4 * index + 1], sequences.at[4 * index + 2] == 0,
                    page_table.at[sequences.at[4 * index + 3]]);
}
