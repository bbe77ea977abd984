#ifndef PLATEAU_H
#define PLATEAU_H

#include <math.h>

typedef struct {
    double best_loss;
    // What the config's learning rates are multiplied by.
    double scale;
} plateau;

#define PLATEAU_START {.best_loss = INFINITY, .scale = 1}

static inline void take_loss(plateau *state, double loss, double factor) {
    if (loss < state->best_loss) state->best_loss = loss;
    else state->scale *= factor;
}

#endif
