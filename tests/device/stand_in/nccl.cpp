// Takes the place of NCCL. A call ends when all its members' streams have reached it, and the slowest of
// their links has had its time. It moves no data.
#include <random>

#include "graphs.h"

using namespace stand_in;

namespace {

constexpr int kRanks = 8, kInFlight = 256, kSplits = 64;

std::atomic<int64_t> transfer_ns{100'000};  // over this rank's link

// One rank's arrivals at the collectives of a communicator, or at its messages to or from one peer.
struct Arrivals {
  int64_t issued;
  struct { std::atomic<int64_t> count; int64_t time_ns, transfer_ns; } latest[kInFlight];
};

struct Board {
  Arrivals collectives[kRanks], sends[kRanks][kRanks], receives[kRanks][kRanks];
  std::atomic<int64_t> members, colours[kSplits][kRanks];
};

struct Comm {
  std::string name;
  int size, rank, splits = 0;
  Board& board = shared<Board>(name);
  std::atomic<bool> is_aborted{false};
  std::shared_ptr<Recording> latest_end;  // its calls run in order, whichever streams they are on

  void await(const std::atomic<int64_t>& count, int64_t least) {
    while (count < least && !is_aborted) usleep(1000);
  }
};

struct Call {
  Comm* comm;
  Arrivals* own;
  std::vector<Arrivals*> members;
  int64_t count = 0;

  void arrive(int64_t time_ns) const {
    auto& slot = own->latest[count % kInFlight];
    slot.time_ns = time_ns, slot.transfer_ns = transfer_ns, slot.count = count;
  }

  int64_t end_ns() const {
    int64_t last_ns = 0, slowest_ns = 0;
    for (const Arrivals* member : members) {
      const auto& slot = member->latest[count % kInFlight];
      if (slot.count < count) return comm->is_aborted ? now_ns() : kUnknown;
      last_ns = std::max(last_ns, slot.time_ns), slowest_ns = std::max(slowest_ns, slot.transfer_ns);
    }
    return last_ns + slowest_ns;
  }
};

// The calls between ncclGroupStart and ncclGroupEnd are one kernel.
thread_local int depth = 0;
thread_local std::map<cudaStream_t, std::vector<Call>> group;

void run_together(Stream& stream, std::vector<Call> calls) {
  for (Call& call : calls) {
    call.count = ++call.own->issued;
    if (call.comm->latest_end) devices.wait(stream, call.comm->latest_end);
  }
  devices.queue(stream, [calls, has_arrived = false](int64_t& time_ns) mutable {
    if (!std::exchange(has_arrived, true)) {
      for (const Call& call : calls) call.arrive(time_ns);
      devices.tell_other_ranks();
    }
    int64_t end_ns = time_ns;
    for (const Call& call : calls) end_ns = std::max(end_ns, call.end_ns());
    return end_ns != kUnknown && (time_ns = end_ns, true);
  });
  for (Call& call : calls) call.comm->latest_end = devices.record(stream);
}

int launch() {
  if (depth) return 0;
  std::lock_guard lock(devices.mutex);
  for (auto& [stream, calls] : std::exchange(group, {})) submit(of(stream), [calls](Stream& own) { run_together(own, calls); });
  return 0;
}

int collective(Comm* comm, cudaStream_t stream) {
  Call& call = group[stream].emplace_back(Call{comm, &comm->board.collectives[comm->rank]});
  for (int rank = 0; rank < comm->size; rank++) call.members.push_back(&comm->board.collectives[rank]);
  return launch();
}

int message(Comm* comm, cudaStream_t stream, Arrivals& own, Arrivals& peers) {
  group[stream].push_back({comm, &own, {&own, &peers}});
  return launch();
}

struct Id { char text[128]; };

}  // namespace

extern "C" {

void stand_in_set_transfer(int64_t ns) { transfer_ns = ns; }

int ncclGetUniqueId(Id* id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "%d-%u", getpid(), std::random_device()());
  return 0;
}
int ncclCommInitRank(Comm** comm, int size, Id id, int rank) {
  *comm = new Comm{id.text, size, rank};
  (*comm)->board.members++;
  (*comm)->await((*comm)->board.members, size);
  return 0;
}
int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, void*) { return ncclCommInitRank(comm, size, id, rank); }
int ncclCommSplit(Comm* comm, int colour, int key, Comm** part, void*) {
  auto& row = comm->board.colours[comm->splits % kSplits];
  const int64_t round = int64_t(++comm->splits) << 48, own = round | int64_t(uint32_t(colour)) << 16 | key;
  row[comm->rank] = own;
  int size = 0, rank = 0;
  for (int other = 0; other < comm->size; other++) {
    comm->await(row[other], round);
    if (row[other] >> 16 == own >> 16) size++, rank += row[other] < own || (row[other] == own && other < comm->rank);
  }
  const std::string name = comm->name + "." + std::to_string(comm->splits) + "." + std::to_string(colour);
  *part = colour < 0 ? nullptr : new Comm{name, size, rank};
  return 0;
}
int ncclCommGetAsyncError(Comm*, int* error) { return *error = 0; }
int ncclCommCount(Comm* comm, int* size) { *size = comm->size; return 0; }
int ncclCommUserRank(Comm* comm, int* rank) { *rank = comm->rank; return 0; }
int ncclCommAbort(Comm* comm) {
  comm->is_aborted = true;
  for (auto& slot : comm->board.collectives[comm->rank].latest) slot.count = 0;  // a late member finds nobody
  return 0;
}
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommRegister) SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclRedOpCreatePreMulSum) SUCCEEDS(ncclRedOpDestroy)

int ncclGroupStart() { depth++; return 0; }
int ncclGroupEnd() { depth--; return launch(); }
int ncclAllReduce(void*, void*, size_t, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclReduceScatter(void*, void*, size_t, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclReduce(void*, void*, size_t, int, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclBroadcast(void*, void*, size_t, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclGather(void*, void*, size_t, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclBcast(void*, size_t, int, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclAllGather(void*, void*, size_t, int, Comm* c, cudaStream_t s) { return collective(c, s); }
int ncclAlltoAll(void*, void*, size_t, int, Comm* c, cudaStream_t s) { return collective(c, s); }
// NCCL 2.32 has each with one more argument, at the end.
#define WITH_CONFIG(name) decltype(name) name##Config __attribute__((alias(#name)));
WITH_CONFIG(ncclAllReduce) WITH_CONFIG(ncclReduceScatter) WITH_CONFIG(ncclReduce) WITH_CONFIG(ncclBroadcast)
WITH_CONFIG(ncclAllGather) WITH_CONFIG(ncclAlltoAll) WITH_CONFIG(ncclGather)
int ncclSend(void*, size_t, int, int peer, Comm* c, cudaStream_t s) {
  return message(c, s, c->board.sends[c->rank][peer], c->board.receives[peer][c->rank]);
}
int ncclRecv(void*, size_t, int, int peer, Comm* c, cudaStream_t s) {
  return message(c, s, c->board.receives[c->rank][peer], c->board.sends[peer][c->rank]);
}
}
