// The work that one group of NCCL operations puts on a stream.
#pragma once

#include <nccl.h>

#include "mesh.h"

namespace standin {

struct Operation {
    enum Kind { SEND, RECEIVE, ALL_GATHER, ALL_REDUCE } kind;
    const void* from;
    void* to;
    // Of one rank's part, in bytes.
    size_t size;
    ncclDataType_t type;
    int peer;

    size_t read_size() const { return kind == RECEIVE ? 0 : size; }
    size_t written_size(int ranks) const {
        return kind == SEND ? 0 : kind == ALL_GATHER ? size * ranks : size;
    }
};

class Exchange {
public:
    Exchange(const Mesh& mesh, std::vector<Operation> operations);

    Progress advance();
    // Leaves what an aborted exchange may leave: numbers that are finite, and wrong.
    void spoil() const;

private:
    void reduce(const Operation& operation, const std::vector<float>& terms) const;

    int ranks;
    std::vector<Operation> operations;
    std::vector<Transfer> transfers;
    // For each all-reduce among the operations, every rank's numbers.
    std::vector<std::vector<float>> terms;
};

}  // namespace standin
