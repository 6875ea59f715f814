"""TensorFlow Lite for Microcontrollers: the `.tflite` of `litert/`, with fewer operators, and the size of its arena."""
