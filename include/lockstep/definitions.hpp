// Every *-inl.hpp. lockstep.hpp includes this, unless lockstep::compiled has built it once.
#pragma once

#include "lockstep/checkpoint/checkpointer-inl.hpp"
#include "lockstep/comm/communicator-inl.hpp"
#include "lockstep/comm/group-inl.hpp"
#include "lockstep/comm/job-inl.hpp"
#include "lockstep/comm/world-inl.hpp"
#include "lockstep/exported/exported-inl.hpp"
#include "lockstep/launch/join-inl.hpp"
#include "lockstep/launch/launch-inl.hpp"
#include "lockstep/step/runner-inl.hpp"
