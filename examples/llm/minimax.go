package llm

// miniMax2 is a layer of MiniMax-M2. It is drawn as OLMoE's is: its routing and its partial rotation
// come with the settings.
func miniMax2(b block, x node) node { return olmoe(b, x) }
