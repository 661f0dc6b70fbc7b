; The functions of an exported model.

@export.sizes = private constant $sizes

define internal i32 @export.start(ptr %memory) #1 {
  %status = call i32 @${prefix}_seed(ptr %memory, i64 $seed)
  ret i32 %status
}

; The key is that of `key_of`: each run adds one to both of its words.
define $seed_linkage i32 @${prefix}_seed(ptr %memory, i64 %seed) #1 {
  %base = call ptr @export.open(ptr %memory)
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %set
unfit:
  ret i32 $error_memory
set:
  %spread = mul i64 %seed, $spread
  %first = insertelement <2 x i64> zeroinitializer, i64 %spread, i32 0
  %key = getelementptr %Control, ptr %base, i64 0, i32 1
  store <2 x i64> %first, ptr %key, align 8
  ret i32 0
}

define i32 @${prefix}_run(ptr %memory$parameters) #1 {
  %base = call ptr @export.open(ptr %memory)
  %key = getelementptr %Control, ptr %base, i64 0, i32 1
  $blocks
  $arrays
  $words
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %check
unfit:
  ret i32 $error_memory
check:
  %are.sound = call i1 @export.are_sound(
      ptr %arrays, ptr @export.sizes, i64 $inputs, i64 $count, i64 0, i64 0, i1 false)
  br i1 %are.sound, label %run, label %unsound
unsound:
  ret i32 $error_argument
run:
  %status = call i32 @$run.private(ptr %words, i64 0, i64 1)
  %used = load <2 x i64>, ptr %key, align 8
  %next = add <2 x i64> %used, splat (i64 1)
  store <2 x i64> %next, ptr %key, align 8
  ret i32 %status
}
