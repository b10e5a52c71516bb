#include "go_asm.h"
#include "textflag.h"

// In each loop AX counts values up to CX, which is a positive multiple of 8.

// func sgdAVX(w, grad *float32, n int, keep, rate float32)
TEXT ·sgdAVX(SB), NOSPLIT, $0-32
	MOVQ         w+0(FP), DI
	MOVQ         grad+8(FP), SI
	MOVQ         n+16(FP), CX
	VBROADCASTSS keep+24(FP), Y6
	VBROADCASTSS rate+28(FP), Y7
	XORQ         AX, AX

loop:
	PREFETCHT0 2048(DI)(AX*4)
	VMULPS     (DI)(AX*4), Y6, Y0
	VMULPS     (SI)(AX*4), Y7, Y1
	VSUBPS     Y1, Y0, Y0
	VMOVUPS    Y0, (DI)(AX*4)
	ADDQ       $8, AX
	CMPQ       AX, CX
	JLT        loop
	VZEROUPPER
	RET

// func adamAVX(a *adam32, w, grad, m, v *float32, n int)
TEXT ·adamAVX(SB), NOSPLIT, $0-48
	MOVQ         a+0(FP), BX
	MOVQ         w+8(FP), DI
	MOVQ         grad+16(FP), SI
	MOVQ         m+24(FP), R8
	MOVQ         v+32(FP), R9
	MOVQ         n+40(FP), CX
	VBROADCASTSS adam32_Beta1(BX), Y6
	VBROADCASTSS adam32_Rest1(BX), Y7
	VBROADCASTSS adam32_Beta2(BX), Y8
	VBROADCASTSS adam32_Rest2(BX), Y9
	VBROADCASTSS adam32_Unbias(BX), Y10
	VBROADCASTSS adam32_Epsilon(BX), Y11
	VBROADCASTSS adam32_Keep(BX), Y12
	VBROADCASTSS adam32_Rate(BX), Y13
	XORQ         AX, AX

loop:
	PREFETCHT0 1024(DI)(AX*4)
	PREFETCHT0 1024(R8)(AX*4)
	PREFETCHT0 1024(R9)(AX*4)
	VMOVUPS    (SI)(AX*4), Y0

	// Y1 is the first moment.
	VMULPS  (R8)(AX*4), Y6, Y1
	VMULPS  Y0, Y7, Y3
	VADDPS  Y3, Y1, Y1
	VMOVUPS Y1, (R8)(AX*4)

	// Y2 is the second.
	VMULPS  (R9)(AX*4), Y8, Y2
	VMULPS  Y0, Y0, Y3
	VMULPS  Y3, Y9, Y3
	VADDPS  Y3, Y2, Y2
	VMOVUPS Y2, (R9)(AX*4)

	VSQRTPS Y2, Y2
	VMULPS  Y2, Y10, Y2
	VADDPS  Y11, Y2, Y2
	VDIVPS  Y2, Y1, Y1
	VMULPS  Y1, Y13, Y1
	VMULPS  (DI)(AX*4), Y12, Y0
	VSUBPS  Y1, Y0, Y0
	VMOVUPS Y0, (DI)(AX*4)

	ADDQ $8, AX
	CMPQ AX, CX
	JLT  loop
	VZEROUPPER
	RET

// CX is a positive multiple of 16 here.

// func squaresAVX(sums *partialSums, x *float32, n int)
TEXT ·squaresAVX(SB), NOSPLIT, $0-24
	MOVQ    sums+0(FP), DI
	MOVQ    x+8(FP), SI
	MOVQ    n+16(FP), CX
	VMOVUPD (DI), Y4
	VMOVUPD 32(DI), Y5
	VMOVUPD 64(DI), Y6
	VMOVUPD 96(DI), Y7
	XORQ    AX, AX

loop:
	VCVTPS2PD (SI)(AX*4), Y0
	VCVTPS2PD 16(SI)(AX*4), Y1
	VCVTPS2PD 32(SI)(AX*4), Y2
	VCVTPS2PD 48(SI)(AX*4), Y3
	VMULPD    Y0, Y0, Y0
	VMULPD    Y1, Y1, Y1
	VMULPD    Y2, Y2, Y2
	VMULPD    Y3, Y3, Y3
	VADDPD    Y0, Y4, Y4
	VADDPD    Y1, Y5, Y5
	VADDPD    Y2, Y6, Y6
	VADDPD    Y3, Y7, Y7
	ADDQ      $16, AX
	CMPQ      AX, CX
	JLT       loop

	VMOVUPD Y4, (DI)
	VMOVUPD Y5, 32(DI)
	VMOVUPD Y6, 64(DI)
	VMOVUPD Y7, 96(DI)
	VZEROUPPER
	RET
