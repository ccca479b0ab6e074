// Gives every kernel the same two exported symbols, whatever its parameters are.
#pragma once

namespace emulator {

// The letter by which Python knows a kind of parameter. Any other type fails to compile.
template <class T>
struct Kind;

template <class T>
struct Kind<T*> {
  static constexpr char LETTER = 'P';
};

template <>
struct Kind<int> {
  static constexpr char LETTER = 'i';
};

template <>
struct Kind<float> {
  static constexpr char LETTER = 'f';
};

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
  static const char letters[] = {Kind<Parameters>::LETTER..., '\0'};
  return letters;
}

// Each argument lies at the start of a 64-bit slot.
template <class T>
T take(const u64*& slot) {
  T value;
  __builtin_memcpy(&value, slot++, sizeof(T));
  return value;
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), const u64* slot) {
  // Braces evaluate from left to right, which the arguments of a function need not.
  struct InOrder {
    InOrder(void (*function)(Parameters...), Parameters... arguments) {
      function(arguments...);
    }
  };
  InOrder{kernel, take<Parameters>(slot)...};
}

}  // namespace emulator

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

#define EMULATOR_ENTRY(kernel)                            \
  EMULATOR_EXPORT const char* emulator_signature() {      \
    return emulator::signature(kernel);                   \
  }                                                       \
  EMULATOR_EXPORT void emulator_entry(const u64* slots) { \
    emulator::call(kernel, slots);                        \
  }
