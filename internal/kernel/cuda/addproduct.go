package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// term is Term in add_product.cu.
type term struct {
	weights, x, out            device.Ptr
	rows, cols, aligned, first int32
}

type addProductsParams struct {
	terms [4]term
	count int32
}

// addProducts lowers operation i. When decoding it takes along others like it, such as those of the keys and
// the values beside that of the queries.
func (l *lowering) addProducts(i int, first *kernel.AddProduct) {
	if !first.Decode || first.Tokens > maxGridRows {
		l.tiledProduct(&first.MatMul, true, nil)
		return
	}
	const threads, rowsEach = 256, 64
	var p addProductsParams
	var members [len(p.terms)]int
	blocks := 0
	for op, j := first, i; op != nil && int(p.count) < len(members); {
		if j == i || l.canAdvance(j) { // the members are not taken yet, so it depends on none of them
			w := op.W
			p.terms[p.count] = term{w.Data, op.X, op.Out, int32(w.Rows), int32(w.Cols), flag(w.Cols%4 == 0 && op.X%16 == 0), int32(blocks)}
			members[p.count], p.count, blocks = j, p.count+1, blocks+ceilDiv(w.Rows, rowsEach)
		}
		op, j = next(l, j, func(a *kernel.AddProduct) bool { return a.Decode && a.Tokens == first.Tokens })
	}
	l.take(members[:p.count]...)
	launch(l, l.modules.named("add_product"), "add_products", shape{grid: [3]int{blocks, first.Tokens}, threads: threads}, &p)
}
