// What all calls of one kind share. collexport/probe/capture/native_plans.py makes plans, and documents them.
#pragma once

#include "event_pool.h"
#include "hook_queue.h"
#include "sequence_numbers.h"
#include "shape_table.h"

namespace collexport {

struct Plan {
  explicit Plan(py::handle plan)
      : numbers(field<std::shared_ptr<SequenceNumbers>>(plan, "numbers")),
        channel(field<Channel>(plan, "channel")),
        sequence(numbers->untagged(channel)),
        all_messages(numbers->untagged(field<Channel>(plan, "channel_for_hooks"))),
        ring(field<std::shared_ptr<Ring>>(plan, "ring")),
        shapes(field<std::shared_ptr<ShapeTable>>(plan, "shapes")),
        start_hooks(field<std::shared_ptr<HookQueue>>(plan, "start_hooks")),
        end_hooks(field<std::shared_ptr<HookQueue>>(plan, "end_hooks")),
        flags(field<int64_t>(plan, "flags")),
        operation(field<int64_t>(plan, "operation")),
        group(field<int64_t>(plan, "group")),
        description(field<int64_t>(plan, "description")),
        has_tags(field<bool>(plan, "has_tags")),
        pool(field<EventPool*>(plan, "pool")),
        backend_stream(field<std::optional<Handle>>(plan, "backend_stream")),
        main_stream(field<std::optional<Handle>>(plan, "main_stream")),
        is_batched(field<bool>(plan, "is_batched")),
        in_python(hold(plan.attr("context"))) {}

  const std::shared_ptr<SequenceNumbers> numbers;
  const Channel channel;
  Count &sequence, &all_messages;  // the same count, unless the calls are messages
  const std::shared_ptr<Ring> ring;
  const std::shared_ptr<ShapeTable> shapes;
  const std::shared_ptr<HookQueue> start_hooks, end_hooks;
  const int64_t flags, operation, group, description;
  const bool has_tags;
  EventPool* const pool;
  const std::optional<Handle> backend_stream, main_stream;
  const bool is_batched;
  const Held in_python;

  uint64_t own_shapes = 0;  // the hash of those in its description
  bool lacks_future = false;
};

}  // namespace collexport
