#include "mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace standin {
namespace {

constexpr int SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC;

// Returns a new socket once `join`, which is `bind` or `connect`, has succeeded on it, or -1.
int open_socket(const std::string& name, int rank, int (*join)(int, const sockaddr*, socklen_t)) {
    sockaddr_un address = {AF_UNIX, {}};
    // A name with no file stays inside its network namespace.
    if (const char* folder = getenv("STANDIN_SOCKETS"))
        snprintf(address.sun_path, sizeof address.sun_path, "%s/%s-%d", folder, name.c_str(), rank);
    else
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", name.c_str(), rank);
    const int opened = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (join(opened, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0)
        return opened;
    close(opened);
    return -1;
}

}  // namespace

bool Stretch::send(int socket) {
    for (ssize_t moved; left && (moved = ::send(socket, at, left, MSG_NOSIGNAL)) > 0;) {
        at += moved, left -= moved;
    }
    return left == 0;
}

bool Stretch::receive(int socket) {
    for (ssize_t moved; left && (moved = recv(socket, at, left, 0)) > 0;)
        at += moved, left -= moved;
    return left == 0;
}

Mesh::Mesh(std::string name, Member self)
    : outgoing(self.ranks, -1),
      incoming(self.ranks, -1),
      members(self.ranks),
      name(name),
      self(self) {
    listener = open_socket(name, self.rank, bind);
    listen(listener, self.ranks);
}

Mesh::~Mesh() {
    close(listener);
    for (const auto* sockets : {&outgoing, &incoming, &callers}) {
        for (const int socket : *sockets) close(socket);
    }
}

// The sign is a listener at the place after the last rank's.
void Mesh::let_go() const {
    static int sign = -1;
    const int raised = open_socket(name, self.ranks, bind);
    if (raised < 0) return;
    listen(raised, self.ranks);
    close(std::exchange(sign, raised));
}

bool Mesh::is_let_go() const { return close(open_socket(name, self.ranks, ::connect)) == 0; }

void Mesh::call_peers() {
    for (int peer = 0; peer < self.ranks; peer++) {
        if (outgoing[peer] >= 0) continue;
        outgoing[peer] = open_socket(name, peer, ::connect);
        if (outgoing[peer] < 0) continue;
        // Bytes move only while the host polls, so the more at once the better.
        const int room = 4 << 20;
        setsockopt(outgoing[peer], SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
        send(outgoing[peer], &self, sizeof self, MSG_NOSIGNAL);
    }
}

bool Mesh::greet_callers() {
    for (int caller; (caller = accept4(listener, nullptr, nullptr, SOCKET_FLAGS)) >= 0;) {
        callers.push_back(caller);
    }
    for (auto caller = callers.begin(); caller != callers.end();) {
        // A greeting is small enough to arrive whole.
        Member peer;
        if (recv(*caller, &peer, sizeof peer, 0) != sizeof peer) {
            ++caller;
            continue;
        }
        if (peer.ranks != self.ranks || incoming[peer.rank] >= 0) return false;
        members[peer.rank] = peer;
        incoming[peer.rank] = *caller;
        caller = callers.erase(caller);
    }
    return true;
}

Progress Mesh::connect() {
    if (listener < 0) return Progress::refused;
    call_peers();
    if (!greet_callers()) return Progress::refused;
    const auto lacks = [](const auto& sockets) {
        return std::count(sockets.begin(), sockets.end(), -1);
    };
    return lacks(outgoing) || lacks(incoming) ? Progress::waiting : Progress::done;
}

Transfer::Transfer(int socket, bool is_sending, Label label, const void* payload)
    : socket(socket),
      is_sending(is_sending),
      ours(label),
      payload{static_cast<char*>(const_cast<void*>(payload)), label.size} {}

Progress Transfer::advance() {
    Stretch out = {reinterpret_cast<char*>(&ours + 1) - unsent, unsent};
    Stretch in = {reinterpret_cast<char*>(&theirs + 1) - unreceived, unreceived};
    const bool are_swapped = out.send(socket) && in.receive(socket);
    unsent = out.left, unreceived = in.left;
    if (!are_swapped) return Progress::waiting;
    if (memcmp(&ours, &theirs, sizeof ours) != 0) return Progress::refused;
    const bool is_moved = is_sending ? payload.send(socket) : payload.receive(socket);
    return is_moved ? Progress::done : Progress::waiting;
}

}  // namespace standin
