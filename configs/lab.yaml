# A lab with Android phones, for `pteline lab`. See docs/labs.md.
# For a lab that offers only its own machine, `name` is enough.
name: my-lab
android:
  llama_main: ~/executorch/cmake-out-android/examples/models/llama/llama_main
  qnn_llama_runner: ~/executorch/build-android/examples/qualcomm/oss_scripts/llama/qnn_llama_runner
  qnn_backend: ~/executorch/build-android/backends/qualcomm/libqnn_executorch_backend.so
  qnn_sdk: ~/qairt/2.49.40
