import json
import os

import pytest

from autotune.errors import AutotuneError
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.store.database import open_store
from autotune.store.documents import write_recording
from autotune.store.exports import export
from autotune.workloads import files
from autotune.workloads.files import read_workload
from autotune.workloads.rows import as_problem
from tests.store.samples import PROBLEMS, winner

CLEAN = "m,n,k,dtype,bits,calls\n4,4096,14336,bfloat16,4,1200\n1,32000,4096,float16,,1\n"
EXPECTED = {
    Matmul(4, 4096, 14336, quantization=Quantization()): 1200,
    Matmul(1, 32000, 4096, "float16"): 1,
}
EXPERTS = "experts:m=8,n=64,k=128,experts=16"
ATTENTION = "attention:heads=8,kv_heads=2,head_size=64,keys=900"
FIRST = '{"m": 4, "n": 4096, "k": 14336, "bits": 4, "calls": 1200}'
SECOND = '{"M": "1", "N": 32000.0, "K": 4096, "dtype": "half", "url": "a://b,]"}'
SAME = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,0"),
    "grouped with points": CLEAN.replace(",", ";").replace("14336", "14.336"),
    "grouped with commas": CLEAN.replace("32000", '"32,000"').replace("1200", '"1,200.00"'),
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , ").replace("float16 ,  ,", 'float16 ,"" ,'),
    "decimals": CLEAN.replace("\n4,", "\n4.000,").replace("4096", "4096.0"),
    "scientific": CLEAN.replace("4096", "4.096E+03").replace("1200", "1.2E+03"),
    "title and total": 'Sizes, as "m" by k\n,,\n' + CLEAN + "\n,,,\nTotal,,,,,1201\nFrom a log\n",
    "comments": CLEAN.replace("\n1,", "\n# 8,8,8\n1,"),
    "joined": CLEAN.replace("1200", "1000") + "K,N,M,Calls,Bits\n14336,4096,4,200,4\n",
    "uncalled": CLEAN + "8,8,8,,,0\n",
    "other columns": (
        "Layer,K,N,M (rows),Precision,op,group,Bits,Group Size,Calls,Note\n"
        '#1,14336,4096,4,BF16,linear,mlp,4,64,1200,"two\nlines"\n'
        "#2,4096,32000,1,Half,head,top,16,64,,shape\n"
    ),
    "spaces": "m  n     k     dtype bits calls\n4  4096  14336 bf16  4  1200\n1 32000 4096 fp16\n",
    "Markdown": (
        "|shape|dtype|bits|calls|\n|-|:-:|-|-|\n|4x4096x14336||4|1200|\n|1x32000x4096|f16|-|1|"
    ),
    "JSON": f"[{FIRST}, {SECOND}]",
    "JSON Lines": f"{FIRST}\n{SECOND}\n",
    "JSON by hand": f'```json\n// a\n{{"shapes": [{FIRST}, /* b */ {SECOND}, // c\n]}}\n```',
    "JSON with shared fields": (
        f'{{"dtype": "fp16", "problems": [[1, 32000, 4096], {FIRST[:-1]}, "dtype": "bf16"}}]}}'
    ),
}


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def read(text, encoding="utf-8", **defaults):
        (tmp_path / "workload").write_bytes(text.encode(encoding))
        return read_workload(tmp_path / "workload", note=notes.append, **defaults)

    return read


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_problems(read, form):
    assert read(SAME[form]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(read, encoding):
    assert read("Résumé\n" + CLEAN, encoding) == EXPECTED


def test_defaults_fill_only_what_is_absent(read):
    packing = Quantization(8, 32)
    defaults = {"dtype": "fp16", "layout": "nn", "quantization": packing}
    assert read("m,n,k,mode\n1,64,64,\n2,64,64,nvfp4", **defaults) == {
        Matmul(1, 64, 64, "float16", "nn", packing): 1,
        Matmul(2, 64, 64, "float16", "nn", Quantization(4, 16, "nvfp4")): 1,
    }
    assert read("m,n,k,dtype,layout,bits\n1,64,64,fp32,TT,\n2,64,64,,,2", **defaults) == {
        Matmul(1, 64, 64, "float32", "tt"): 1,
        Matmul(2, 64, 64, "float16", "nn", Quantization(2, 32)): 1,
    }


@pytest.mark.parametrize(
    "text, changes",
    [
        ("B,M,N,K\n12,4,96,256", {"batch": 12}),
        ("batch_count,m,n,k\n3,4,96,256", {"batch": 3}),
        ("m,n,k,transA,transB\n4,96,256,T,N", {"layout": "tn"}),
        ("m,n,k,transpose\n4,96,256,false", {"layout": "nn"}),
        ("m,n,k,layout,trans_a\n4,96,256,TT,1", {"layout": "tt"}),
        ("M,K,N,Bias\n4,256,96,96", {"epilogue": Epilogue(bias=True)}),
        ("m,n,k,A,B\n4,96,256,f16:row,f16:row", {"dtype": "float16", "layout": "nn"}),
        ("m,n,k,A,B\n4,96,256,f32:column,f32:column", {"dtype": "float32", "layout": "tt"}),
        ("m,n,k,A,B\n4,96,256,fp16,int4", {"dtype": "float16", "quantization": Quantization()}),
        ("m,n,k,a_type\n4,96,256,f16_r", {"dtype": "float16"}),
        ('shape\n"(4, 96, 256)"', {}),
        ("MxNxK\n4x96x256", {}),
        ("layer,m,n,k\n#1 qkv,4,96,256", {}),
        (",m,n,k,note\n0,4,96,256,first", {}),
        ("m,n,k\n4,96,256,", {}),
        ("m,n,k,quant\n4,96,256,q8/g32", {"quantization": Quantization(8, 32)}),
        ("m,n,k,quantization\n4,96,256,MXFP4", {"quantization": Quantization(4, 32, "mxfp4")}),
        (
            '[{"m": 4, "n": 96, "k": 256, "quantization": {"bits": 4, "group_size": 32}}]',
            {"quantization": Quantization(4, 32)},
        ),
        (
            '{"epilogue": {"bias": true}, "problems": [{"shape": {"m": 4, "n": 96, "k": 256}}]}',
            {"epilogue": Epilogue(bias=True)},
        ),
    ],
)
def test_the_usual_spellings_are_read(read, notes, text, changes):
    assert read(text) == {Matmul(4, 96, 256, **changes): 1}
    assert notes == []


@pytest.mark.parametrize(
    "text, said",
    [
        ("m,n,k,dtpye\n4,96,256,fp16", "'dtpye' (is it dtype?) was not read"),
        ("m,n,k,A,B\n4,96,256,,weights", "line 2: B was not read"),
        ("shape\n4x96x256\nunknown", "line 3: left out, as text in place of a size"),
        ("m,n,k\n4,96,256\nB", "line 3: left out, as text in place of a size"),
        ("m,n,k,\n4,96,256,4", "'column 4' was not read"),
        ("layer,m,n,k\nsum,4,128,512\nproj,4,96,256", "line 2: left out"),
        ("All in 4-bit\nm,n,k\n4,96,256", "line 1: a dtype or format in a title"),
        ("op,m,n,k\nconv2d,4,96,256", "line 2: read as a plain product"),
        ("shape,m,n,k\n8x8x8,4,96,256", "line 2: m, n and k were read"),
        ('[{"m": 4, "n": 96, "k": 256, "weights": {"bits": 4}}]', "'weights'"),
        ('{"bitz": 4, "problems": ["4x96x256"]}', "'bitz' (is it bits?)"),
        (
            "GemmTunableOp_BFloat16_TN,tn_96_4_256\nGemmTunableOp_double_TN,tn_8_8_8",
            "line 2: left out, as MLX has no such",
        ),
    ],
)
def test_what_is_not_read_is_named(read, notes, text, said):
    assert read(text) == {Matmul(4, 96, 256): 1}
    [note] = notes
    assert said in note


@pytest.mark.parametrize(
    "text, word",
    [
        ("op,m,n,k,experts\nexperts,8,64,128,16", EXPERTS),
        ("op,m,n,k,experts\nMoE,8,64,128,16", EXPERTS),
        ("m,n,k,experts\n8,64,128,16", EXPERTS),
        ("m,n,k,experts\n8,64,128,0", "8x64x128"),
        (f'shape\n"{EXPERTS}"', EXPERTS),
        ("MxNxK\n8x64x128\nMxNxK\n", "8x64x128"),
        ("heads,kv_heads,head_size,keys\n8,2,64,900", ATTENTION),
        ("op,heads,kv_heads,head_size,keys\nattention,8,2,64,900", ATTENTION),
        ('[{"m": 8, "n": 64, "k": 128, "experts": 16}]', EXPERTS),
    ],
)
def test_an_operation_is_told_by_its_name_or_its_sizes(read, text, word):
    assert read(text) == {as_problem(word): 1}


def test_a_recording_comes_back_whatever_the_defaults(tmp_path):
    calls = {problem: count for count, problem in enumerate(PROBLEMS, 1)}
    write_recording(tmp_path / "calls", calls)
    assert read_workload(tmp_path / "calls", dtype="fp16", quantization=Quantization(8)) == calls
    assert json.loads((tmp_path / "calls").read_text())["version"] == 2


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
@pytest.mark.filterwarnings("error")
def test_an_export_is_a_workload(db, tmp_path, name):
    with open_store(db) as store:
        store.merge(map(winner, PROBLEMS))
        export(store, tmp_path / name)
    assert read_workload(tmp_path / name) == dict.fromkeys(PROBLEMS, 1)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_tunableop_is_column_major(read, delimiter):
    text = """Validator,PT_VERSION,2.6.0
GemmTunableOp_BFloat16_TN,tn_11008_16_4096_ld_4096_4096_11008,Gemm_Hipblaslt_1,0.03
GemmTunableOp_BFloat16_TN,tn_11008_16_4096_ld_4096_4096_11008,BLAS_PARAMS: { M: 11008 }
GemmAndBiasTunableOp_Half_NN,nn_1024_8_512,1219,0.01
GemmStridedBatchedTunableOp_float_NT,nt_64_32_128_B_12_ld_64_32_64
GemmTunableOp_double_TT,tt_8_8_8_ld_8_8_8,Default,0.2
GemmTunableOp_c10::complex<float>_NN,nn_8_8_8_ld_8_8_8,Default,0.2
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_8_8_8_ld_8_8_8_rw_0_bias_None
"""
    assert read(text.replace(",", delimiter)) == {
        Matmul(16, 11008, 4096, "bfloat16", "nt"): 2,
        Matmul(8, 1024, 512, "float16", "nn", epilogue=Epilogue(bias=True)): 1,
        Matmul(32, 64, 128, "float32", "tn", batch=12): 1,
    }


@pytest.mark.parametrize(
    "text, cause",
    [
        (" \n", "it is empty"),
        ("m,n,k\n", "no problem"),
        ("4,4096,4096\n", "no header"),
        ("PK\3\4", "save it as CSV"),
        ("m,n,k,M\n1,2,3,4", "line 1: two columns are named m"),
        ("title\nm,n,k\n\n4,4,096,8", "line 4: it has 4 cells under 3"),
        ("m,n,k,note\n4,4096,14,336,", "line 2: it has 5 cells under 4"),
        ("m,n,k,bias\n4,8,16,16", "line 2: bias must be true, false or the length N"),
        ("m,n,k,layout,transB\n4,8,8,nn,T", "line 2: layout is given as both"),
        ("m,n,k,quant\n4,8,8,q4_K_M", "line 2: unknown quantization"),
        ("m,n,k\n4,8,8\n4", "line 3: n must be a whole number, not ''"),
        ("m,n,k\n#REF!,8,8", "line 2: m must be a whole number, not '#REF!'"),
        ("m,n,k\n4.500,8,8", "line 2: m must be a whole number, not 4.5"),
        ("m;n;k\n4;32.000;8", "line 2: n '32.000' could be 32 or 32000"),
        ("m,n,k\n4,1.28E+05,8", "line 2: n '1.28e+05' may have been rounded"),
        ("shape\n4x8x8\nBx8x8", "line 3: in the shape 'Bx8x8'"),
        ("shape\n4x8x8\n[? x 8 x 8]", "line 3: in the shape"),
        ("m,n,k,A,B\n4,8,8,f16:row,f32:row", "line 2: dtype is given as both"),
        ("m,n,k,A,B\n4,8,8,e4m3:row,e4m3:row", "line 2: unknown dtype 'e4m3'"),
        ("heads,kv_heads,head_size\n8,2,64", "or op and that operation's sizes"),
        ("op,heads,kv_heads,head_size\nattention,8,2,64", "line 2: keys is missing"),
        ("m,n,k,calls\n4,8,8,-1", "line 2: calls must be"),
        ("m,n,k,bits,group\n4,8,64,4,32", "line 2: a group needs 2 to 4 widths"),
        ("m,n,k,dtype\n4,8,8,int8", "line 2: unknown dtype 'int8'"),
        ("m,n,k,bits\n4,8,100,4", "line 2: K=100 is not a multiple"),
        ('m,n,k,note\n4,8,8,"open\n5,8,8,', "line 2: a quoted cell"),
        ("Validator,PT_VERSION,2\nGemm,tn_8_8_8", "line 2: 'Gemm,tn_8_8_8' is not a TunableOp"),
        ("GemmTunableOp_Half_TN,tn_8_8", "line 1: "),
        ('["4x8x8", 7]', "problem 2: it must be an object"),
        ('[{"m": 4, "n": 8}]', "problem 1: k is missing"),
        ('[{"m": 4, "M": 8}]', "problem 1: m is given twice"),
        ('[\n{"m": 4\n"n": 8}]', "line 3, column 1"),
        ('{"layers": []}', 'a list "problems"'),
        ('{"format": "mlx-autotune-workload", "version": 99, "problems": []}', "is newer"),
        ("[" * 40 + "]" * 40, "32 levels"),
        ("[" * 100_000, "nested too deeply"),
        ("m,n,k\n" + "1,1,1\n" * 200_000, "200,000 lines"),
        ("[" + '"1x1x1",' * 200_000 + '"1x1x1"]', "200,000 entries"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_names_its_place_and_cause(read, text, cause):
    with pytest.raises(AutotuneError, match="cannot read the workload") as raised:
        read(text)
    assert cause in str(raised.value) and str(raised.value).isprintable()


def test_a_huge_file_is_not_read(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", files.MOST_BYTES + 1)
    with pytest.raises(AutotuneError, match="64 MiB"):
        read_workload(tmp_path / "huge")
