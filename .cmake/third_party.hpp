// The precompiled header of the tests and examples.
// doctest stays out: it is cheap to parse, and a test must drop LibTorch's CHECK macro before including it.
#pragma once

#include <torch/script.h>
#include <torch/torch.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <span>
