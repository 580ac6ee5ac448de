// Reads a routing, in which each token has `count` choices. They are numbered on through the tokens.

uint expert_of(Floats routing, uint count, uint choice) {
    return uint(routing.at[choice + choice / count * count]);
}

float share_of(Floats routing, uint count, uint choice) {
    return routing.at[choice + choice / count * count + count];
}

// sort_choices.comp writes blocks of these two words, and then the choices.
const uint kBlockExpert = 0, kBlockLength = 1, kBlockHeader = 2;
