#include "exchange.h"

#include <algorithm>

namespace standin {

Exchange::Exchange(const Mesh& mesh, std::vector<Operation> given)
    : ranks(mesh.members.size()), operations(std::move(given)), terms(operations.size()) {
    for (size_t nth = 0; nth < operations.size(); nth++) {
        const auto& [kind, from, to, size, type, peer] = operations[nth];
        const Transfer::Label label = {kind == Operation::RECEIVE ? Operation::SEND : kind, type,
                                       size};
        if (kind == Operation::SEND) {
            transfers.emplace_back(mesh.outgoing[peer], true, label, from);
        } else if (kind == Operation::RECEIVE) {
            transfers.emplace_back(mesh.incoming[peer], false, label, to);
        } else {
            if (kind == Operation::ALL_REDUCE) terms[nth].resize(size / sizeof(float) * ranks);
            char* parts =
                static_cast<char*>(kind == Operation::ALL_REDUCE ? terms[nth].data() : to);
            for (int rank = 0; rank < ranks; rank++) {
                transfers.emplace_back(mesh.outgoing[rank], true, label, from);
                transfers.emplace_back(mesh.incoming[rank], false, label, parts + rank * size);
            }
        }
    }
}

Progress Exchange::advance() {
    // Transfers advance together, except that those on one socket keep their order.
    std::vector<int> busy;
    for (Transfer& transfer : transfers) {
        if (std::count(busy.begin(), busy.end(), transfer.socket)) continue;
        const Progress progress = transfer.advance();
        if (progress == Progress::refused) return progress;
        if (progress == Progress::waiting) busy.push_back(transfer.socket);
    }
    if (!busy.empty()) return Progress::waiting;
    for (size_t nth = 0; nth < operations.size(); nth++) reduce(operations[nth], terms[nth]);
    return Progress::done;
}

// As in a ring: each stretch is added up in turn, from a different rank.
void Exchange::reduce(const Operation& operation, const std::vector<float>& terms) const {
    const size_t count = terms.size() / ranks;
    for (size_t at = 0; at < count; at++) {
        const size_t first = (at * ranks / count + 1) % ranks;
        float sum = terms[first * count + at];
        for (int step = 1; step < ranks; step++) sum += terms[(first + step) % ranks * count + at];
        static_cast<float*>(operation.to)[at] = sum;
    }
}

void Exchange::spoil() const {
    for (const Operation& operation : operations) {
        std::fill_n(static_cast<char*>(operation.to), operation.written_size(ranks), 0x3c);
    }
}

}  // namespace standin
