// Every *-inl.hpp. lockstep.hpp includes this, unless lockstep::compiled has built it once.
#pragma once

#include "lockstep/launch/launch-inl.hpp"
#include "lockstep/step/runner-inl.hpp"
