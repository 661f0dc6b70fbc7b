; A CPython builtin of one argument, the feeds. Its `self` is a tuple that starts with the address
; of a table, which bridge.py fills in. $head is the size of an object's header.

%Array = type { [$head x i8], ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, nd, dims, strides, base, descr, flags
%Descr = type { [$head x i8], ptr, i32 }                           ; typeobj; kind, type and byte order
%Table = type { i64, ptr, ptr, i64, i64, i64, ptr, ptr, ptr, i64, ptr, ptr, ptr, [0 x %Argument] }
%Argument = type { ptr, ptr, i64, ptr, ptr, i64, i64 }  ; name, descr, rank, dims, value, its bytes, word
; See journal.py: the state, its checkpoint, their bytes, the period, the entries, and the feeds.
%Journal = type { ptr, ptr, i64, i64, i64, i64, [0 x %Logged] }
%Logged = type { i64, ptr, i64 }  ; word, the first entry, the bytes of one

@_Py_NoneStruct = external global i8
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyDict_New()
declare ptr @PyDict_Copy(ptr)
declare i64 @PyDict_Size(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memmove(ptr, ptr, i64)

define internal ptr @type_of(ptr %object) alwaysinline {
  %end = getelementptr i8, ptr %object, i64 $head
  %field = getelementptr ptr, ptr %end, i64 -1
  %type = load ptr, ptr %field
  ret ptr %type
}

define internal i32 @kind_of(ptr %descr) alwaysinline {
  %fields = load %Descr, ptr %descr
  %bytes = extractvalue %Descr %fields, 2
  %kind = and i32 %bytes, 16777215
  ret i32 %kind
}

; Puts the data of one feed among the words, if it is the dense array that the code expects.
define internal i1 @accept(ptr %feeds, ptr %record, ptr %array_type, ptr %words) {
  %wanted = load %Argument, ptr %record
  %name = extractvalue %Argument %wanted, 0
  %object = call ptr @PyDict_GetItem(ptr %feeds, ptr %name)
  %is_absent = icmp eq ptr %object, null
  br i1 %is_absent, label %refuse, label %check_type
check_type:
  %type = call ptr @type_of(ptr %object)
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %check_header, label %refuse
check_header:
  %array = load %Array, ptr %object
  %descr = extractvalue %Array %array, 6
  %wanted_descr = extractvalue %Argument %wanted, 1
  %kind = call i32 @kind_of(ptr %descr)
  %wanted_kind = call i32 @kind_of(ptr %wanted_descr)
  %same_kind = icmp eq i32 %kind, %wanted_kind
  %nd = extractvalue %Array %array, 2
  %rank = sext i32 %nd to i64
  %wanted_rank = extractvalue %Argument %wanted, 2
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %flags = extractvalue %Array %array, 7
  %layout = and i32 %flags, 257  ; NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
  %is_dense = icmp eq i32 %layout, 257
  %same_type = and i1 %same_kind, %same_rank
  %header_fits = and i1 %same_type, %is_dense
  br i1 %header_fits, label %check_shape, label %refuse
check_shape:
  %dims = extractvalue %Array %array, 3
  %wanted_dims = extractvalue %Argument %wanted, 3
  %dims_bytes = mul i64 %rank, 8
  %shape_order = call i32 @memcmp(ptr %dims, ptr %wanted_dims, i64 %dims_bytes)
  %same_shape = icmp eq i32 %shape_order, 0
  br i1 %same_shape, label %check_value, label %refuse
check_value:
  %data = extractvalue %Array %array, 1
  %word_index = extractvalue %Argument %wanted, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  store ptr %data, ptr %word
  %value = extractvalue %Argument %wanted, 4
  %value_bytes = extractvalue %Argument %wanted, 5
  %value_order = call i32 @memcmp(ptr %data, ptr %value, i64 %value_bytes)
  %same_value = icmp eq i32 %value_order, 0
  ret i1 %same_value
refuse:
  ret i1 false
}

; Makes one output, and puts it in the results and its data among the words.
define internal i1 @provide(ptr %results, ptr %record, ptr %array_type, ptr %new_array, ptr %words) {
  %wanted = load %Argument, ptr %record
  %descr = extractvalue %Argument %wanted, 1
  %rank = extractvalue %Argument %wanted, 2
  %nd = trunc i64 %rank to i32
  %dims = extractvalue %Argument %wanted, 3
  call void @Py_IncRef(ptr %descr)
  %object = call ptr %new_array(ptr %array_type, ptr %descr, i32 %nd, ptr %dims, ptr null, ptr null, i32 0, ptr null)
  %failed = icmp eq ptr %object, null
  br i1 %failed, label %fail, label %keep
keep:
  %array = load %Array, ptr %object
  %data = extractvalue %Array %array, 1
  %word_index = extractvalue %Argument %wanted, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  store ptr %data, ptr %word
  %name = extractvalue %Argument %wanted, 0
  %status = call i32 @PyDict_SetItem(ptr %results, ptr %name, ptr %object)
  call void @Py_DecRef(ptr %object)
  %kept = icmp eq i32 %status, 0
  ret i1 %kept
fail:
  ret i1 false
}

; Makes the state that a run wrote the one that the next run reads.
define internal void @swap(ptr %words, ptr %pairs, i64 %count) alwaysinline {
start:
  br label %next
next:
  %i = phi i64 [0, %start], [%after, %pair]
  %has_pair = icmp ult i64 %i, %count
  br i1 %has_pair, label %pair, label %done
pair:
  %after = add i64 %i, 1
  %record = getelementptr { i64, i64 }, ptr %pairs, i64 %i
  %places = load { i64, i64 }, ptr %record
  %left_index = extractvalue { i64, i64 } %places, 0
  %right_index = extractvalue { i64, i64 } %places, 1
  %left_word = getelementptr ptr, ptr %words, i64 %left_index
  %right_word = getelementptr ptr, ptr %words, i64 %right_index
  %left = load ptr, ptr %left_word
  %right = load ptr, ptr %right_word
  store ptr %right, ptr %left_word
  store ptr %left, ptr %right_word
  br label %next
done:
  ret void
}

; Keeps what it takes to undo the run that follows. The state's first word counts the runs.
define internal void @record(ptr %journal, ptr %words) alwaysinline {
start:
  %is_kept = icmp ne ptr %journal, null
  br i1 %is_kept, label %look, label %done
look:
  %fields = load %Journal, ptr %journal
  %state = extractvalue %Journal %fields, 0
  %checkpoint = extractvalue %Journal %fields, 1
  %state_bytes = extractvalue %Journal %fields, 2
  %period = extractvalue %Journal %fields, 3
  %entries = extractvalue %Journal %fields, 4
  %count = extractvalue %Journal %fields, 5
  %runs = load i64, ptr %state
  %entry = urem i64 %runs, %entries
  %phase = urem i64 %runs, %period
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %save, label %next
save:
  call ptr @memmove(ptr %checkpoint, ptr %state, i64 %state_bytes)
  br label %next
next:
  %i = phi i64 [0, %look], [0, %save], [%after, %feed]
  %has_feed = icmp ult i64 %i, %count
  br i1 %has_feed, label %feed, label %done
feed:
  %after = add i64 %i, 1
  %record = getelementptr %Journal, ptr %journal, i64 0, i32 6, i64 %i
  %logged = load %Logged, ptr %record
  %word_index = extractvalue %Logged %logged, 0
  %log = extractvalue %Logged %logged, 1
  %bytes = extractvalue %Logged %logged, 2
  %word = getelementptr ptr, ptr %words, i64 %word_index
  %data = load ptr, ptr %word
  %offset = mul i64 %entry, %bytes
  %place = getelementptr i8, ptr %log, i64 %offset
  call ptr @memmove(ptr %place, ptr %data, i64 %bytes)
  br label %next
done:
  ret void
}

define internal ptr @none() alwaysinline {
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

define internal ptr @run(ptr %table, ptr %feeds) {
start:
  %fields = load %Table, ptr %table
  %entry = extractvalue %Table %fields, 1
  %words = extractvalue %Table %fields, 2
  %gil_flag = extractvalue %Table %fields, 3
  %inputs = extractvalue %Table %fields, 4
  %arguments = extractvalue %Table %fields, 5
  %dict_type = extractvalue %Table %fields, 6
  %array_type = extractvalue %Table %fields, 7
  %new_array = extractvalue %Table %fields, 8
  %type = call ptr @type_of(ptr %feeds)
  %is_dict = icmp eq ptr %type, %dict_type
  br i1 %is_dict, label %count, label %decline
count:
  %given = call i64 @PyDict_Size(ptr %feeds)
  %is_complete = icmp eq i64 %given, %inputs
  br i1 %is_complete, label %next_input, label %decline
next_input:
  %i = phi i64 [0, %count], [%after_i, %input]
  %has_input = icmp ult i64 %i, %inputs
  br i1 %has_input, label %input, label %begin_outputs
input:
  %after_i = add i64 %i, 1
  %input_record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %i
  %fits = call i1 @accept(ptr %feeds, ptr %input_record, ptr %array_type, ptr %words)
  br i1 %fits, label %next_input, label %decline
begin_outputs:
  %results = call ptr @PyDict_New()
  %no_dict = icmp eq ptr %results, null
  br i1 %no_dict, label %raise, label %next_output
next_output:
  %o = phi i64 [%inputs, %begin_outputs], [%after_o, %output]
  %has_output = icmp ult i64 %o, %arguments
  br i1 %has_output, label %output, label %choose
output:
  %after_o = add i64 %o, 1
  %output_record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %o
  %made = call i1 @provide(ptr %results, ptr %output_record, ptr %array_type, ptr %new_array, ptr %words)
  br i1 %made, label %next_output, label %raise
choose:
  %journal = extractvalue %Table %fields, 11
  call void @record(ptr %journal, ptr %words)
  %releases_gil = icmp ne i64 %gil_flag, 0
  br i1 %releases_gil, label %hold_feeds, label %short_run
short_run:
  %short_status = call i32 %entry(ptr %words)
  br label %finish
hold_feeds:  ; Another thread may empty the caller's dictionary meanwhile.
  %held = call ptr @PyDict_Copy(ptr %feeds)
  %not_held = icmp eq ptr %held, null
  br i1 %not_held, label %raise, label %long_run
long_run:
  %thread = call ptr @PyEval_SaveThread()
  %long_status = call i32 %entry(ptr %words)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_DecRef(ptr %held)
  br label %finish
finish:
  %status = phi i32 [%short_status, %short_run], [%long_status, %long_run]
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %succeed, label %report
succeed:
  %swaps = extractvalue %Table %fields, 9
  %pairs = extractvalue %Table %fields, 10
  call void @swap(ptr %words, ptr %pairs, i64 %swaps)
  %counter = extractvalue %Table %fields, 12
  %calls = load i64, ptr %counter
  %one_more = add i64 %calls, 1
  store i64 %one_more, ptr %counter
  ret ptr %results
report:
  call void @Py_DecRef(ptr %results)
  %wide_status = sext i32 %status to i64
  %number = call ptr @PyLong_FromLong(i64 %wide_status)
  ret ptr %number
raise:
  call void @Py_DecRef(ptr %results)
  ret ptr null
decline:
  %nothing = call ptr @none()
  ret ptr %nothing
}

; The table's first word is a lock on its arena and its words.
define ptr @loopwise_call(ptr %self, ptr %feeds) {
  %address = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table = call ptr @PyLong_AsVoidPtr(ptr %address)
  %was_busy = atomicrmw xchg ptr %table, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %free, label %busy
free:
  %result = call ptr @run(ptr %table, ptr %feeds)
  store atomic i64 0, ptr %table release, align 8
  ret ptr %result
busy:
  %nothing = call ptr @none()
  ret ptr %nothing
}
