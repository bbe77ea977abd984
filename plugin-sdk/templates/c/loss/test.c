#include <assert.h>
#include <math.h>
#include <stdio.h>

#include "hinge.h"

static void only_classes_within_the_margin_add_loss(void) {
    const float scores[] = {2, 1.5f, 0, 3};
    assert(squared_hinge(scores, 4, 0, 1, NULL) == 0.5 * 0.5 + 2 * 2);
    assert(squared_hinge(scores, 4, 3, 1, NULL) == 0);
}

static void the_gradient_matches_finite_differences(void) {
    const float step = 1.0f / 64;
    for (size_t target = 0; target < 4; target++) {
        float scores[] = {0.25f, -1.5f, 1, 0.5f}, gradient[4] = {0};
        squared_hinge(scores, 4, target, 1, gradient);
        for (size_t c = 0; c < 4; c++) {
            float score = scores[c];
            scores[c] = score + step;
            double above = squared_hinge(scores, 4, target, 1, NULL);
            scores[c] = score - step;
            double below = squared_hinge(scores, 4, target, 1, NULL);
            scores[c] = score;
            assert(fabs((above - below) / (2 * step) - gradient[c]) < 1e-5);
        }
    }
}

static void a_nan_is_not_hidden(void) {
    assert(isnan(squared_hinge((float[]){1, NAN}, 2, 0, 1, NULL)));
}

int main(void) {
    only_classes_within_the_margin_add_loss();
    the_gradient_matches_finite_differences();
    a_nan_is_not_hidden();
    puts("ok");
}
