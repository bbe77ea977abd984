// Joins the ranks of a communicator by abstract Unix sockets, which vanish with their process.
// Nothing here blocks, and a peer that has died looks like one that is slow.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace standin {

enum class Progress { waiting, done, refused };

// What each rank tells the others as it connects.
struct Member {
    int rank, ranks, device;
    uint64_t host;
};

// Moves bytes through a socket, a little at a time.
struct Stretch {
    char* at;
    size_t left;

    bool send(int socket);
    bool receive(int socket);
};

class Mesh {
public:
    Mesh(std::string name, Member self);
    Mesh(const Mesh&) = delete;
    ~Mesh();

    Progress connect();
    // From now on, and for as long as this process lives, the peers' `is_let_go` holds.
    void let_go() const;
    bool is_let_go() const;

    // Each pair of ranks has a socket for either direction, and a rank is paired with itself too.
    std::vector<int> outgoing, incoming;
    std::vector<Member> members;

private:
    void call_peers();
    bool greet_callers();

    std::string name;
    Member self;
    int listener;
    // Accepted, but yet to say who they are.
    std::vector<int> callers;
};

// One end of a message. The ends first swap labels, so a send waits for its receive, and a
// mismatch is seen by both.
class Transfer {
public:
    struct Label {
        uint32_t operation, type;
        uint64_t size;
    };

    Transfer(int socket, bool is_sending, Label label, const void* payload);

    Progress advance();

    const int socket;

private:
    bool is_sending;
    Label ours, theirs = {};
    size_t unsent = sizeof(Label), unreceived = sizeof(Label);
    Stretch payload;
};

}  // namespace standin
