#include <assert.h>
#include <stdio.h>

#include "coverage.h"

static void confidence_is_the_top_probability(void) {
    const float scores[] = {0, logf(6), logf(3)};
    assert(top_class(scores, 3) == 1 && fabs(confidence(scores, 3) - 0.6) < 1e-6);
    assert(confidence((float[]){1e4f, 1e4f}, 2) == 0.5);
    assert(confidence((float[]){1, NAN}, 2) == 0);
}

static void accuracy_is_over_covered_samples_only(void) {
    tally tally = {0};
    count_sample(&tally, false, true);
    assert(coverage(tally) == 0 && covered_accuracy(tally) == 0);
    count_sample(&tally, true, true);
    count_sample(&tally, true, false);
    assert(coverage(tally) == 2.0 / 3 && covered_accuracy(tally) == 0.5);
}

int main(void) {
    confidence_is_the_top_probability();
    accuracy_is_over_covered_samples_only();
    puts("ok");
}
