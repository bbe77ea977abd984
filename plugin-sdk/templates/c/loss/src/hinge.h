#ifndef HINGE_H
#define HINGE_H

#include <stddef.h>

// One sample's loss: the sum over wrong classes c of max(0, margin + scores[c] - scores[target])^2.
// Adds its derivative by each score to `gradient`, unless that is NULL.
static inline double squared_hinge(const float *scores, size_t classes, size_t target,
                                   double margin, float *gradient) {
    double loss = 0;
    for (size_t c = 0; c < classes; c++) {
        double shortfall = margin + scores[c] - scores[target];
        // Not fmax, which would hide a NaN from the host.
        if (c == target || shortfall <= 0) continue;
        loss += shortfall * shortfall;
        if (gradient) {
            gradient[c] += (float)(2 * shortfall);
            gradient[target] -= (float)(2 * shortfall);
        }
    }
    return loss;
}

#endif
