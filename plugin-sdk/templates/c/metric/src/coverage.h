#ifndef COVERAGE_H
#define COVERAGE_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    double samples, covered, correct;
} tally;

// The first index of the largest score.
static inline size_t top_class(const float *scores, size_t classes) {
    size_t top = 0;
    for (size_t c = 1; c < classes; c++)
        if (scores[c] > scores[top]) top = c;
    return top;
}

// The softmax probability of the top class. JSON has no NaN, so scores that give one give 0.
static inline double confidence(const float *scores, size_t classes) {
    double largest = scores[top_class(scores, classes)], sum = 0;
    for (size_t c = 0; c < classes; c++) sum += exp(scores[c] - largest);
    return isnan(sum) ? 0 : 1 / sum;
}

static inline void count_sample(tally *tally, bool covered, bool correct) {
    tally->samples++;
    tally->covered += covered;
    tally->correct += covered && correct;
}

static inline double coverage(tally tally) {
    return tally.samples ? tally.covered / tally.samples : 0;
}

static inline double covered_accuracy(tally tally) {
    return tally.covered ? tally.correct / tally.covered : 0;
}

#endif
