; What exported models and streams share. Attributes #1 keep code to the architecture's baseline.

; The front of the caller's memory: a tag that says it is set up, the key for random draws, and the
; phase of a stream: 0 while its input goes on, 1 after the end, and 2 once it has to be reset.
%Control = type { i64, [2 x i64], i64 }
; The bytes of an array: a fixed number, those for each input frame, and those for each chunk.
%Size = type { i64, i64, i64 }

$messages

define ptr @${prefix}_message(i32 %status) #1 {
  %place = sub i32 %status, $least_status
  %is.known = icmp ult i32 %place, $known_statuses
  %index = select i1 %is.known, i32 %place, i32 $known_statuses
  %entry = getelementptr ptr, ptr @export.messages, i32 %index
  %text = load ptr, ptr %entry
  ret ptr %text
}

define internal ptr @export.aligned(ptr %memory) #1 {
  %address = ptrtoint ptr %memory to i64
  %negated = sub i64 0, %address
  %padding = urem i64 %negated, $alignment
  %base = getelementptr i8, ptr %memory, i64 %padding
  ret ptr %base
}

; Clearing all the memory also maps its pages, so that no later call waits for that.
define i32 @${prefix}_init(ptr %memory, $size %bytes) #1 {
  %is.null = icmp eq ptr %memory, null
  %is.small = icmp ult $size %bytes, $memory_bytes
  %is.unfit = or i1 %is.null, %is.small
  br i1 %is.unfit, label %unfit, label %clear
unfit:
  ret i32 $error_memory
clear:
  %base = call ptr @export.aligned(ptr %memory)
  call void @llvm.memset.p0.i64(ptr %base, i8 0, i64 $end, i1 false)
  %can.run = call i1 @export.has_features()
  br i1 %can.run, label %ready, label %lacking
lacking:
  ret i32 $error_cpu
ready:
  store i64 $tag, ptr %base
  %status = call i32 @export.start(ptr %memory)
  ret i32 %status
}

; The control words, or null unless the memory has been set up for this model.
define internal ptr @export.open(ptr %memory) #1 {
  %is.null = icmp eq ptr %memory, null
  br i1 %is.null, label %none, label %look
none:
  ret ptr null
look:
  %base = call ptr @export.aligned(ptr %memory)
  %tag = load i64, ptr %base
  %is.ours = icmp eq i64 %tag, $tag
  %result = select i1 %is.ours, ptr %base, ptr null
  ret ptr %result
}

define internal i64 @export.bytes(ptr %sizes, i64 %index, i64 %frames, i64 %chunks) #1 {
  %at = getelementptr %Size, ptr %sizes, i64 %index
  %size = load %Size, ptr %at
  %fixed = extractvalue %Size %size, 0
  %frame = extractvalue %Size %size, 1
  %chunk = extractvalue %Size %size, 2
  %in.frames = mul i64 %frame, %frames
  %in.chunks = mul i64 %chunk, %chunks
  %open = add i64 %in.frames, %in.chunks
  %bytes = add i64 %fixed, %open
  ret i64 %bytes
}

define internal i64 @export.address(ptr %arrays, i64 %index) #1 {
  %at = getelementptr i64, ptr %arrays, i64 %index
  %array = load ptr, ptr %at
  %address = ptrtoint ptr %array to i64
  ret i64 %address
}

; Whether no array is null, and none from number %first.written on overlaps an earlier one.
; With %in.place, it may be the very array of an input.
define internal i1 @export.are_sound(
    ptr %arrays, ptr %sizes, i64 %first.written, i64 %count, i64 %frames, i64 %chunks, i1 %in.place
) #1 {
entry:
  br label %each
each:
  %i = phi i64 [0, %entry], [%i.next, %next]
  %has.more = icmp ult i64 %i, %count
  br i1 %has.more, label %array, label %sound
array:
  %start = call i64 @export.address(ptr %arrays, i64 %i)
  %size = call i64 @export.bytes(ptr %sizes, i64 %i, i64 %frames, i64 %chunks)
  %stop = add i64 %start, %size
  %is.empty = icmp eq i64 %size, 0
  br i1 %is.empty, label %next, label %filled
filled:
  %is.null = icmp eq i64 %start, 0
  br i1 %is.null, label %unsound, label %present
present:
  %is.written = icmp uge i64 %i, %first.written
  br i1 %is.written, label %others, label %next
others:
  %j = phi i64 [0, %present], [%j.next, %other]
  %is.earlier = icmp ult i64 %j, %i
  br i1 %is.earlier, label %other, label %next
other:
  %from = call i64 @export.address(ptr %arrays, i64 %j)
  %length = call i64 @export.bytes(ptr %sizes, i64 %j, i64 %frames, i64 %chunks)
  %to = add i64 %from, %length
  %begins.before = icmp ult i64 %from, %stop
  %ends.after = icmp ugt i64 %to, %start
  %has.bytes = icmp ne i64 %length, 0
  %meets = and i1 %begins.before, %ends.after
  %overlaps = and i1 %meets, %has.bytes
  %is.input = icmp ult i64 %j, %first.written
  %is.same = icmp eq i64 %from, %start
  %is.that.input = and i1 %is.input, %is.same
  %is.allowed = and i1 %is.that.input, %in.place
  %harms = select i1 %is.allowed, i1 false, i1 %overlaps
  %j.next = add i64 %j, 1
  br i1 %harms, label %unsound, label %others
next:
  %i.next = add i64 %i, 1
  br label %each
sound:
  ret i1 true
unsound:
  ret i1 false
}
