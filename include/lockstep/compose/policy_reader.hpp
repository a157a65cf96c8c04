// Reads a policy's type: its declaration, what is wrong with it, and its handle.
#pragma once

#include <c10/util/Type.h>

#include <concepts>
#include <type_traits>
#include <utility>

#include "lockstep/compose/policy_handle.hpp"
#include "lockstep/extend/policy.hpp"
#include "lockstep/plan/fault.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI { namespace detail {

template <class P>
concept Declared = requires { requires std::same_as<decltype(P::declaration), const Declaration>; };

template <class P>
concept NamesHooks = requires { typename std::bool_constant<Hooks(P::hooks).save>; };

/// Where a policy's declaration and functions are: in itself, or in its `Algorithm`.
template <class P>
struct BodyOf : std::type_identity<P> {};

template <class P>
  requires(!std::is_const_v<P>) && Declared<typename P::Algorithm>
struct BodyOf<P> : std::type_identity<typename P::Algorithm> {};

template <class P>
using Body = typename BodyOf<P>::type;

/// All below speaks of bodies.
template <class P>
concept Policy = std::is_class_v<P> && !std::is_const_v<P> && !ModelHandle<P> && (Declared<P> || NamesHooks<P>);

template <class P>
concept Vetoes = requires(P& policy, const Step& step) {
  { policy.before_update(step) } -> std::same_as<bool>;
};

template <class P>
concept HasFields = requires(P& policy, Fields& fields) {
  { policy.fields(fields) } -> std::same_as<void>;
};

/// What the policy wrote itself.
template <Policy P>
constexpr Declaration written_declaration() {
  Declaration written;
  if constexpr (Declared<P>) written = P::declaration;
  if constexpr (NamesHooks<P>) written.hooks = P::hooks;
  written.needs_settings = written.needs_settings || requires { requires P::needs_settings; };
  return written;
}

/// With an op for each hook that runs in a step.
template <Policy P>
constexpr Declaration full_declaration() {
  Declaration full = written_declaration<P>();
  if (full.hooks.before_update) {
    full.ops.push_back({.op = "before_update",
                        .stage = Stage::before_update,
                        .when = When::unless_skipped,
                        .needs = Fact::gradient | Fact::true_weights,
                        .takes = Vetoes<P> ? Fact::agreement : Fact::none,
                        .may_skip = Vetoes<P>,
                        .meaning = "call the hook"});
  }
  if (full.hooks.after_step) {
    full.ops.push_back(
        {.op = "after_step", .stage = Stage::after_step, .needs = Fact::new_clock, .meaning = "call the hook"});
  }
  return full;
}

/// Whether a member of each name exists, whatever its signature. A template or an overload has no address, but is
/// callable.
template <class P>
constexpr Hooks defined_hooks() {
  return {.before_update = requires { &P::before_update; } || requires(P& p, const Step& s) { p.before_update(s); },
          .after_step = requires { &P::after_step; } || requires(P& p, const Step& s) { p.after_step(s); },
          .save = requires { &P::save; } || requires(P& p, const Step& s) { p.save(s); },
          .load = requires { &P::load; } || requires(P& p, const Step& s, const Values& v) { p.load(s, v); },
          .configure = requires { &P::configure; } || requires(P& p, StepSettings& s) { p.configure(s); },
          .unwind = requires { &P::unwind; } || requires(P& p) { p.unwind(); }};
}

template <class P>
constexpr Hooks well_formed_hooks() {
  return {.before_update =
              Vetoes<P> || requires(P& p, const Step& s) { requires std::is_void_v<decltype(p.before_update(s))>; },
          .after_step = requires(P& p, const Step& s) { requires std::is_void_v<decltype(p.after_step(s))>; },
          .save = requires(P& p, const Step& s) { requires std::same_as<decltype(p.save(s)), Values>; },
          .load = requires(P& p, const Step& s, const Values& v) { requires std::is_void_v<decltype(p.load(s, v))>; },
          .configure = requires(P& p, StepSettings& s) { p.configure(s); },
          .unwind = requires(P& p) { p.unwind(); }};
}

template <Policy P>
constexpr Fault hook_fault() {
  const Hooks declared = written_declaration<P>().hooks;
  const Hooks defined = defined_hooks<P>();
  const Hooks well_formed = well_formed_hooks<P>();
  for (const auto hook :
       {&Hooks::before_update, &Hooks::after_step, &Hooks::save, &Hooks::load, &Hooks::configure, &Hooks::unwind}) {
    if (declared.*hook && !(defined.*hook)) return Fault::hook_missing;
    if (!(declared.*hook) && defined.*hook) return Fault::hook_undeclared;
    if (declared.*hook && !(well_formed.*hook)) return Fault::hook_signature;
  }
  return declared.save == declared.load ? Fault::none : Fault::hook_signature;
}

template <class P, std::size_t I>
inline constexpr Stage stage_of_op = written_declaration<P>().ops[I].stage;

template <class P, Stage S>
concept RunsAt = requires(P& policy, const Step& step) { policy.run(At<S>{}, step); };

template <class P>
using OpIndices = std::make_index_sequence<written_declaration<P>().ops.size()>;

template <class P, std::size_t... I>
constexpr bool runs_its_ops(std::index_sequence<I...>) {
  return ((is_trainers_stage(stage_of_op<P, I>) || RunsAt<P, stage_of_op<P, I>>) && ...);
}

template <Policy P>
constexpr Fault policy_fault() {
  const Declaration declared = written_declaration<P>();
  if (hook_fault<P>() != Fault::none) return hook_fault<P>();
  if (Declared<P> && !std::is_empty_v<P> && !HasFields<P>) return Fault::fields_missing;
  if (!runs_its_ops<P>(OpIndices<P>{})) return Fault::op_without_run;
  if (declared.slot == Slot::wire && !Codec<P> && !BucketCodec<P>) return Fault::not_a_codec;
  if (is_averager(declared) && !Averager<P>) return Fault::not_an_averager;
  if (declared.slot != Slot::wire && (Codec<P> || (Declared<P> && BucketCodec<P>))) return Fault::slot_undeclared;
  return !is_averager(declared) && Averager<P> ? Fault::slot_undeclared : Fault::none;
}

/// What messages and checkpoints know it by.
template <Policy P>
const char* policy_name() {
  if constexpr (written_declaration<P>().name != nullptr) {
    return P::declaration.name;
  } else if constexpr (
      requires { static_cast<const char*>(P::name); } && requires { typename std::bool_constant<P::name[0] != 0>; }) {
    return P::name;
  } else {
    static const std::string type = c10::demangle(typeid(P).name());
    return type.c_str();
  }
}

template <Stage S, class P>
void run_if_at(P& policy, Stage stage, const Step& step) {
  if constexpr (!is_trainers_stage(S)) {
    if (stage == S) policy.run(At<S>{}, step);
  }
}

template <Policy P, std::size_t... I>
void run_op([[maybe_unused]] P& policy, [[maybe_unused]] Stage stage, [[maybe_unused]] const Step& step,
            std::index_sequence<I...>) {
  constexpr Hooks hooks = written_declaration<P>().hooks;
  (run_if_at<stage_of_op<P, I>>(policy, stage, step), ...);
  if constexpr (hooks.before_update && Vetoes<P>) {
    if (stage == Stage::before_update && !policy.before_update(step)) step.skip();
  } else if constexpr (hooks.before_update) {
    if (stage == Stage::before_update) policy.before_update(step);
  }
  if constexpr (hooks.after_step) {
    if (stage == Stage::after_step) policy.after_step(step);
  }
}

inline PolicyHandle handle_of(None&) { return {}; }

template <Policy P>
PolicyHandle handle_of(P& policy) {
  constexpr Declaration declared = written_declaration<P>();
  PolicyHandle handle{.policy = &policy, .name = policy_name<P>(), .traits = declared.traits};
  handle.run = [](void* p, Stage stage, const Step& step) { run_op(*static_cast<P*>(p), stage, step, OpIndices<P>{}); };
  if constexpr (HasFields<P>) handle.fields = [](void* p, Fields& fields) { static_cast<P*>(p)->fields(fields); };
  if constexpr (declared.hooks.configure)
    handle.configure = [](void* p, StepSettings& settings) { static_cast<P*>(p)->configure(settings); };
  if constexpr (declared.hooks.unwind) handle.unwind = [](void* p) { static_cast<P*>(p)->unwind(); };
  if constexpr (declared.hooks.save) {
    handle.save = [](void* p, const Step& step) { return static_cast<P*>(p)->save(step); };
    handle.load = [](void* p, const Step& step, const Values& values) { static_cast<P*>(p)->load(step, values); };
  }
  if constexpr (declared.slot == Slot::wire && Codec<P>) {
    handle.reduce = [](void* p, const Step& step, const NamedTensors& terms) {
      static_cast<P*>(p)->reduce(step, terms);
    };
    handle.conclude = [](void* p, bool applied) { static_cast<P*>(p)->conclude(applied); };
  } else if constexpr (declared.slot == Slot::wire) {
    handle.bucket_codec = {&policy,
                           [](const void* p, const at::Tensor& values, double count) {
                             return static_cast<const P*>(p)->encode(values, count);
                           },
                           [](const void* p, const at::Tensor& code, const at::Tensor& values, double count) {
                             static_cast<const P*>(p)->decode(code, values, count);
                           }};
  }
  if constexpr (is_averager(declared)) {
    handle.sharing = [](const void* p, std::int64_t step) -> std::int64_t {
      return static_cast<const P*>(p)->sharing(step);
    };
    handle.next_meeting = [](const void* p, std::int64_t step) -> std::int64_t {
      return static_cast<const P*>(p)->next_meeting(step);
    };
    handle.average = [](void* p, const Step& step) { return static_cast<P*>(p)->average(step); };
    handle.synchronize = [](void* p, const Step& step) { static_cast<P*>(p)->synchronize(step); };
  }
  return handle;
}

}}}  // namespace lockstep::LOCKSTEP_ABI::detail
